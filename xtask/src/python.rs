//! A Python that has the packages which the tests compare with.

use std::path::PathBuf;

use anyhow::Result;
use xshell::cmd;

use crate::project::Project;
use crate::test::{Args, Outcome};

/// That NumPy is the first that speaks DLPack 1.0.
const PACKAGES: [&str; 3] = ["numpy>=2.1", "safetensors>=0.6", "ml_dtypes"];
const HAS_THEM: &str =
    "import ml_dtypes, numpy, safetensors; numpy.ones(1).__dlpack__(max_version=(1, 0))";

/// Returns `None` if there is none, and none may be installed.
pub(crate) fn find(project: &Project, args: &Args) -> Result<Option<PathBuf>> {
    let (sh, venv) = (&project.sh, project.target.join("venv"));
    let in_venv = venv.join(if cfg!(windows) { "Scripts/python" } else { "bin/python" });
    let works =
        |python: &PathBuf| cmd!(sh, "{python} -c {HAS_THEM}").ignore_stderr().read().is_ok();
    let found = [in_venv.clone(), "python3".into()].into_iter().find(works);
    if found.is_some() || !args.install {
        return Ok(found);
    }
    if cmd!(sh, "python3 -c 'import ensurepip'").ignore_stderr().read().is_err() {
        project.apt_install(&["python3-venv"])?;
    }
    cmd!(sh, "python3 -m venv {venv}").run()?;
    cmd!(sh, "{in_venv} -m pip install --quiet --disable-pip-version-check {PACKAGES...}").run()?;
    Ok(Some(in_venv))
}

pub(crate) fn missing() -> Outcome {
    Outcome::Skipped(format!("install Python's {}, or pass --install", PACKAGES.join(", ")))
}

/// A step of `cargo xtask test`: a checkpoint from Python's safetensors, and back to it.
pub(crate) fn safetensors(project: &Project, args: &Args) -> Result<Outcome> {
    let Some(python) = find(project, args)? else { return Ok(missing()) };
    let memhal = project.cli()?;
    cmd!(project.sh, "{python} crates/memhal-safetensors/tests/round_trip.py {memhal}").run()?;
    Ok(Outcome::Passed)
}
