//! `memhal replay`, and the logs that it reads.

use std::fs;

use serde_json::Value;

use crate::{complaint, json, memhal, stdout};

/// A log that memhal 0.1 wrote. Every later version must read it, so it never changes.
const FIRST_FORMAT: &str = include_str!("logs/memhal-0.1.csv");
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

fn save(name: &str, contents: impl AsRef<[u8]>) -> String {
    let path = format!("{}/{name}.csv", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&path, contents).unwrap();
    path
}

fn replay(name: &str, contents: impl AsRef<[u8]>) -> Value {
    json(&["replay", &save(name, contents), "--json"])
}

/// The report of a run with one variable set.
fn replay_with(variable: &str, value: &str, path: &str) -> Value {
    let output = memhal(&["replay", path, "--json"]).env(variable, value).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn the_first_format_is_still_read() {
    let report = replay("first", FIRST_FORMAT);
    let keys = ["allocations", "frees", "failed_allocations", "unknown_frees", "live_bytes_at_end"];
    assert_eq!(keys.map(|key| report[key].as_u64().unwrap()), [8, 7, 1, 1, 3_145_728]);
    assert_eq!(report["peak_live_bytes"], 8_145_728);
    assert!(report["peak_reserved_bytes"].as_u64().unwrap() >= 8_145_728);
    let text = stdout(&["replay", &save("first", FIRST_FORMAT)]);
    assert!(text.contains("1 failed allocations, 1 frees of unknown pointers"), "{text}");
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let windows = FIRST_FORMAT.replace('\n', "\r\n");
    let tabs = format!("\u{feff}{}", windows.replace(',', "\t"));
    let quote = |row: &str| format!("\"{}\"\n", row.replace(',', "\",\""));
    let quoted =
        FIRST_FORMAT.lines().map(quote).collect::<String>().replace("3145728", "3,145,728");
    let reverse = |row: &str| row.rsplit(',').collect::<Vec<_>>().join(", ") + "\n";
    let savings: [Vec<u8>; 12] = [
        quoted.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        // Latin-1, with no-break spaces between the thousands.
        FIRST_FORMAT.replace("3145728", "3\u{a0}145\u{a0}728").chars().map(|it| it as u8).collect(),
        format!("\"My run\n{FIRST_FORMAT}# the end,\"\n").into(),
        format!("\u{feff}{windows}").into(),
        FIRST_FORMAT.replace('\n', "\r").to_uppercase().into(),
        format!("sep=;\n{}", FIRST_FORMAT.replace(',', ";")).into(),
        tabs.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        tabs.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        quoted.into(),
        FIRST_FORMAT.lines().map(reverse).collect::<String>().into(),
        format!("My run,,,\n\n{}", FIRST_FORMAT.replace('\n', ",,\n,,,,,,,\n")).into(),
        format!("{HEADER}{}", FIRST_FORMAT.trim_end()).into(),
    ];
    let expected = replay("plain", FIRST_FORMAT);
    for (index, saving) in savings.iter().enumerate() {
        assert_eq!(replay("saved", saving), expected, "{index}");
    }
}

#[test]
fn rmms_failures_and_empty_allocations_are_counted() {
    let rows = "7,1:2:3.4,allocate failure,(nil),99,0\n7,1:2:3.5,allocate,0x0,0,0\n";
    let report = replay("rmm", format!("{HEADER}{rows}{rows}7,1:2:3.6,free,0x0,0,0\n"));
    let keys = ["allocations", "frees", "failed_allocations", "unknown_frees", "peak_live_bytes"];
    assert_eq!(keys.map(|key| report[key].as_u64().unwrap()), [2, 1, 2, 0, 0]);
}

#[test]
fn an_empty_allocation_may_share_its_pointer_with_a_real_one() {
    for rows in [
        ["allocate,0x1,8", "allocate,0x1,0", "free,0x1,0", "allocate,0x2,8"],
        ["allocate,0x1,0", "allocate,0x1,8", "free,0x1,0", "allocate,0x2,8"],
    ] {
        let report = replay("shared", format!("Action,Pointer,Size\n{}\n", rows.join("\n")));
        assert_eq!(report["peak_live_bytes"], 16, "{rows:?}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, cause) in [
        ("1,t,allocate,0x2,12 apples,0x0", "not a whole number"),
        ("1,t,allocate,0x2,1.54E+08,0x0", "has been rounded"),
        ("1,t,allocate,1.4E+14,8,0x0", "not an address"),
        ("1,t,realloc,0x2,8,0x0", "\"realloc\" is not"),
        ("1,t,allocate,0x1,8,0x0", "live since line 2"),
        ("#N/A,t,allocate,0x2,#REF!,0x0", "not a whole number"),
        ("1,t,allocate,0x2,81", "it has 5 cells"),
        ("1,t,allocate,0x2,1,024,0x0", "it has 7 cells"),
        ("1,t,allocate,\"0x2,8,0x0", "quote"),
    ] {
        let log = format!("{HEADER}1,t,allocate,0x1,8,0x0\n\n{row}\n").replace('\n', "\r\n");
        let error = complaint(&["replay", &save("bad", log)]);
        assert!(error.contains("line 4: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_file_that_is_no_log_is_refused() {
    assert!(complaint(&["replay", &save("empty", "")]).contains("no header"));
    let headless = FIRST_FORMAT.replace(HEADER, "");
    assert!(complaint(&["replay", &save("headless", headless)]).contains("line 1: "));
    assert!(complaint(&["replay", "missing.csv"]).contains("cannot read missing.csv"));
}

#[test]
fn the_exit_status_says_whether_the_log_fits() {
    let path = save("budget", FIRST_FORMAT);
    assert_eq!(json(&["replay", &path, "--budget", "12MiB", "--json"])["fits"], true);
    let output = memhal(&["replay", &path, "--budget", "4MiB", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["fits"], false);
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("does not fit: line 7") && error.contains("4194304 allowed"), "{error}");
}

#[test]
fn the_environment_chooses_slabs_or_no_pool() {
    let path = save("modes", FIRST_FORMAT);
    let off = replay_with("MEMHAL_POOL", "off", &path);
    assert_eq!(off["driver_allocations"], off["allocations"]);
    assert_eq!(off["peak_reserved_bytes"], off["peak_live_bytes"]);
    assert_eq!(replay_with("MEMHAL_POOL", "slabs", &path)["driver_allocations"], 2);
    let output = memhal(&["replay", &path]).env("MEMHAL_POOL", "maybe").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("use on, slabs or off"));
}

#[test]
fn a_run_logs_what_replay_reads_and_never_over_its_input() {
    let (input, log) = (save("input", FIRST_FORMAT), save("logged", ""));
    let first = replay_with("MEMHAL_ALLOC_LOG", &log, &input);
    let second = json(&["replay", &log, "--json"]);
    for key in ["allocations", "peak_live_bytes", "peak_reserved_bytes"] {
        assert_eq!(first[key], second[key], "{key}");
    }
    let bench = ["bench", "--filter", "alloc-trace", "--trace", &input];
    for args in [&["replay", &input][..], &["replay", "-"], &bench] {
        let stdin = fs::File::open(&input).unwrap();
        let output = memhal(args).env("MEMHAL_ALLOC_LOG", &input).stdin(stdin).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("would overwrite"), "{args:?}");
        assert_eq!(fs::read_to_string(&input).unwrap(), FIRST_FORMAT);
    }
}

#[test]
fn the_bench_times_a_log() {
    let path = save("timed", FIRST_FORMAT);
    let report = json(&["bench", "--filter", "alloc-trace", "--trace", &path, "--json"]);
    assert_eq!(report["rows"][0]["bytes"], 8_145_728);
    assert_eq!(report["rows"][0]["shape"], "timed, 16 calls");
}

#[test]
fn only_the_budget_decides_whether_a_log_fits() {
    const SIZE: u64 = 1 << 42;
    let log = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&log, format!("Action,Pointer,Size\nallocate,0x1000,{SIZE}\n")).unwrap();
    for pool in ["--device=host", "--slabs"] {
        let args = ["replay", log.path().to_str().unwrap(), pool, "--json", "--budget"];
        let report = crate::json(&[&args[..], &["8192GiB"]].concat());
        assert_eq!(report["peak_reserved_bytes"], SIZE);
        assert_eq!(report["driver_allocations"] == 1, pool == "--slabs");
        assert!(crate::complaint(&[&args[..], &["4095GiB"]].concat()).contains("does not fit"));
    }
}
