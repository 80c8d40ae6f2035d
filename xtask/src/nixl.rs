//! The NIXL example, on host memory.

use anyhow::Result;
use xshell::cmd;

use crate::project::Project;
use crate::python;
use crate::test::{Args, Outcome};

const MANIFEST: &str = "examples/nixl/Cargo.toml";
/// The wheel has NIXL's own build of its library and of UCX, and runs without a GPU.
const WHEEL: &str = "nixl-cu13==1.5.2";

/// A step of `cargo xtask test`.
pub(crate) fn step(project: &Project, args: &Args) -> Result<Outcome> {
    let (sh, wheel) = (&project.sh, project.target.join("nixl"));
    if !wheel.exists() {
        let Some(python) = python::find(project, args)?.filter(|_| args.install) else {
            return Ok(Outcome::Skipped(format!("pass --install to get {WHEEL} and libclang")));
        };
        project.apt_install(&["libclang1-14", "libclang-common-14-dev"])?;
        let options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile"];
        cmd!(sh, "{python} -m pip install {options...} --target {wheel} {WHEEL}").run()?;
    }
    let cargo = |command| project.cargo().args([command, "--locked", "--manifest-path", MANIFEST]);
    cargo("clippy").args(["--", "--deny", "warnings"]).run()?;
    cargo("run")
        .args(["--", "host"])
        .env("LD_LIBRARY_PATH", wheel.join(".nixl_cu13.mesonpy.libs"))
        .envs([("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")])
        .run()?;
    Ok(Outcome::Passed)
}
