//! Finding a Rust toolchain that has the parts a task needs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, cmd};

use crate::project::Project;

/// Something that a toolchain may lack.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    /// The standard library, built for this target.
    Target(&'a str),
    /// The standard library's source.
    Source,
}

pub(crate) struct Toolchain<'a> {
    project: &'a Project,
    /// The folder of its programs, unless it is the one in use.
    bin: Option<PathBuf>,
}

/// This machine's target.
pub(crate) fn native() -> String {
    format!("{}-unknown-linux-gnu", std::env::consts::ARCH)
}

impl<'a> Toolchain<'a> {
    /// Finds `parts`: in the toolchain in use, from conda-forge where there is `micromamba`, or
    /// else from rustup. The second is the oldest Rust that memhal supports, put in `folder`.
    pub(crate) fn with(project: &'a Project, parts: &[Part], folder: &Path) -> Result<Self> {
        Self::of_version(project, env!("CARGO_PKG_RUST_VERSION"), parts, folder)
    }

    /// As [`with`](Self::with), for parts that conda-forge has only in another `version`.
    pub(crate) fn of_version(
        project: &'a Project,
        version: &str,
        parts: &[Part],
        folder: &Path,
    ) -> Result<Self> {
        let (sh, in_use) = (&project.sh, Self { project, bin: None });
        if parts.iter().all(|part| part.is_installed(project)) {
            return Ok(in_use);
        }
        let prefix = folder.join(format!("rust-{version}"));
        let ready = prefix.join("ready");
        if !ready.exists() {
            if cmd!(sh, "micromamba --version").output().is_err() {
                let components = parts.iter().map(|part| part.name());
                cmd!(sh, "rustup component add {components...}").run()?;
                return Ok(in_use);
            }
            let names = parts.iter().map(|part| part.name());
            let names = names.chain(["rust".to_owned(), Part::Target(&native()).name()]);
            sh.remove_path(&prefix)?;
            // Its dependencies are a C toolchain, and the system has one.
            cmd!(sh, "micromamba create --quiet --yes --no-deps --prefix {prefix}")
                .args(names.map(|name| format!("{name}={version}")))
                .args(["--override-channels", "--channel", "conda-forge"])
                .run()?;
            sh.write_file(ready, "")?;
        }
        Ok(Self { project, bin: Some(prefix.join("bin")) })
    }

    pub(crate) fn cargo(&self) -> Cmd<'a> {
        let Some(bin) = &self.bin else { return self.project.cargo() };
        self.project.sh.cmd(bin.join("cargo")).env("RUSTC", bin.join("rustc")).quiet()
    }
}

impl Part<'_> {
    /// What both rustup and conda-forge call it.
    fn name(self) -> String {
        match self {
            Self::Target(target) => format!("rust-std-{target}"),
            Self::Source => "rust-src".into(),
        }
    }

    fn is_installed(self, project: &Project) -> bool {
        let (question, below): (&[&str], _) = match self {
            Self::Target(target) => (&["target-libdir", "--target", target], ""),
            Self::Source => (&["sysroot"], "lib/rustlib/src/rust/library"),
        };
        let folder = cmd!(project.sh, "rustc --print {question...}").read();
        folder.is_ok_and(|folder| Path::new(&folder).join(below).exists())
    }
}
