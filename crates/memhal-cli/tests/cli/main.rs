//! The `memhal` command, run as a user runs it, on a machine whose only device is the host.

#![cfg(test)]

mod bench;
mod conformance;
mod info;
mod keys;
mod load;
mod replay;

use std::process::{Command, Output, Stdio};

fn memhal(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memhal"));
    for backend in ["ASCEND", "CUDA", "OPENCL"] {
        command.env(format!("MEMHAL_{backend}_LIBRARY"), "/no/such/driver");
    }
    command.env_remove("MEMHAL_DEVICE").args(args);
    command
}

/// The standard output of a run that succeeds.
#[track_caller]
fn stdout(args: &[&str]) -> String {
    let Output { status, stdout, stderr } = memhal(args).output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn json(args: &[&str]) -> serde_json::Value {
    serde_json::from_str(&stdout(args)).unwrap()
}

/// The standard error of a run that fails.
#[track_caller]
fn complaint(args: &[&str]) -> String {
    let Output { status, stderr, .. } = memhal(args).output().unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}");
    String::from_utf8(stderr).unwrap()
}

#[test]
fn a_closed_pipe_is_no_error() {
    for args in [&["info"][..], &["info", "--json"], &["conformance", "--filter", "first_program"]]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = memhal(args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args:?}: {output:?}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = memhal(&["info"]).stdout(full).stderr(Stdio::piped()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write"));
}
