//! Runs the Android build of the tests on this machine.
//!
//! No Android C library can be had without the NDK, so they are linked against glibc, with a shim for what
//! differs. That covers memhal's Android code and the system calls that it makes, and not bionic or SELinux.

use anyhow::Result;
use xshell::cmd;

use crate::opencl::{self, OCLGRIND};
use crate::project::Project;
use crate::toolchain::{Part, Toolchain};

const TARGET: &str = "x86_64-linux-android";
/// conda-forge lacks that target for the oldest Rust that memhal supports.
const RUST: &str = "1.94.0";

pub(crate) fn test(project: &Project) -> Result<()> {
    opencl::install(project)?;
    let (sh, folder) = (&project.sh, project.target.join("cross/android"));
    let shim = sh.create_dir(&folder)?.join("shim.o");
    cmd!(sh, "gcc -c -fPIC -o {shim} xtask/src/android/shim.c").run()?;
    // Linker scripts, in place of the libraries that every Android program names.
    for (library, script) in [("unwind", "INPUT(-lgcc_s)"), ("log", ""), ("android", "")] {
        sh.write_file(
            folder.join(format!("lib{library}.so")),
            format!("/* {library} */ {script}"),
        )?;
    }
    let flags = [
        "-Clinker=gcc".to_owned(),
        format!("-L{}", folder.display()),
        format!("-Clink-arg={}", shim.display()),
        "-Clink-arg=-Wl,--wrap=sysconf,--wrap=strerror_r".to_owned(),
    ];
    let cargo = Toolchain::of_version(project, RUST, &[Part::Target(TARGET)], &folder)?
        .cargo()
        .args(["test", "--target", TARGET, "--package", "sim-mali", "--test", "android"])
        .env("CARGO_TARGET_DIR", folder.join("build"))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    // PoCL itself makes NUMA calls.
    Ok(cargo.env("SIM_MALI_TEST_DRIVER", OCLGRIND.icd(project)?).run()?)
}
