//! Runs tests in a QEMU guest that has three NUMA nodes, huge pages, real dma-bufs, a V4L2 camera
//! (vivid) and a source of dma-buf fences (vgem).
//!
//! QEMU, the kernel and BusyBox are unpacked from Debian 12's packages into `target/vm`, and nothing
//! is installed. The guest is emulated and has no network.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::project::{EVERYTHING, Project};

/// Debian 12's smaller cloud kernel has no media drivers, no DRM and no sync files.
const KERNEL: &str = "linux-image-6.12-amd64";
/// The modules that the guest loads, each after those that it needs, with their options.
const MODULES: [(&str, &str); 16] = [
    ("mc", ""),
    ("videobuf2-common", ""),
    ("videodev", ""),
    ("videobuf2-v4l2", ""),
    ("v4l2-tpg", ""),
    ("v4l2-dv-timings", ""),
    ("rc-core", ""),
    ("cec", ""),
    ("videobuf2-memops", ""),
    ("videobuf2-vmalloc", ""),
    ("videobuf2-dma-contig", ""),
    // All HDMI: `/dev/video0` is a camera, `video1` an output, and `video2` a multi-planar camera.
    (
        "vivid",
        "n_devs=2 node_types=0x101,0x1 multiplanar=1,2 num_inputs=1,1 input_types=3,3 num_outputs=1,1 output_types=1,1",
    ),
    ("drm", ""),
    ("drm_kms_helper", ""),
    ("drm_shmem_helper", ""),
    ("vgem", ""),
];
const PACKAGES: [&str; 5] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];

/// Nodes 0 and 1 have a processor each. Node 2 has only memory, as a GPU's or a CXL device's has.
const MACHINE: &str = "-accel tcg -cpu max -smp 2,sockets=2 -m 3G \
    -nodefaults -nic none -display none -serial stdio -no-reboot \
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0,memdev=m0 \
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=1,memdev=m1 \
    -object memory-backend-ram,id=m2,size=2G -numa node,nodeid=2,memdev=m2 \
    -numa dist,src=0,dst=1,val=21 -numa dist,src=0,dst=2,val=31 -numa dist,src=1,dst=2,val=31";

/// Eight pages of 2 MiB on nodes 0 and 2, none on node 1, and one of 1 GiB on node 2.
const BOOT_OPTIONS: &str = "console=ttyS0 quiet panic=-1 no_timer_check numa_balancing=disable \
    transparent_hugepage=always hugepagesz=2M hugepages=0:8,2:8 hugepagesz=1G hugepages=2:1";

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tracefs trace /sys/kernel/tracing
verdict=passed
";

/// `cargo xtask vm`: the host suite, with the tests that need the guest's hardware.
pub(crate) fn run(project: &Project) -> Result<()> {
    let mut guest = Guest::new(project)?;
    guest.add_test(&test_binary(project, "host")?, &[], &["--include-ignored"])?;
    crate::examples::add_to_guest(project, &mut guest)?;
    crate::opencl::add_to_guest(project, &mut guest)?;
    guest.boot()
}

/// Builds the workspace's integration test called `name`, and says where it is.
pub(crate) fn test_binary(project: &Project, name: &str) -> Result<PathBuf> {
    let build = project.cargo().args(["build", "--test", name]).args(EVERYTHING);
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut tests = messages.filter(|message| message["target"]["kind"][0] == "test");
    let binary = tests.find_map(|test| test["executable"].as_str().map(PathBuf::from));
    binary.with_context(|| format!("cargo built no test called {name}"))
}

/// A guest's files and tests, gathered before it boots.
pub(crate) struct Guest<'a> {
    sh: &'a Shell,
    folder: PathBuf,
    script: String,
}

impl<'a> Guest<'a> {
    /// A guest with only a shell and the modules in it. The first call fetches about 130 MB.
    pub(crate) fn new(project: &'a Project) -> Result<Self> {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "the guest runs this machine's own binaries, so it needs x86-64 Linux"
        );
        let (sh, folder) = (&project.sh, project.target.join("vm"));
        if !MODULES.iter().all(|(name, _)| module(&folder, name).exists()) {
            fetch(sh, &folder).context(
                "cannot fetch the guest; it needs Debian 12, with the bookworm-security suite",
            )?;
        }
        let mut guest = Self { sh, folder, script: INIT.to_owned() };
        sh.remove_path(guest.inside("/"))?;
        for mount in ["/bin", "/dev", "/proc", "/sys", "/tmp"] {
            sh.create_dir(guest.inside(mount))?;
        }
        sh.copy_file(guest.busybox(), guest.inside("/bin"))?;
        for (name, options) in MODULES {
            sh.copy_file(module(&guest.folder, name), guest.inside("/"))?;
            writeln!(guest.script, "insmod /{name}.ko {options} || verdict=failed")?;
        }
        Ok(guest)
    }

    /// Copies a file, or a folder and all that it holds, to the same absolute path in the guest.
    pub(crate) fn add_file(&self, path: &Path) -> Result<()> {
        let root = self.inside("/");
        Ok(cmd!(self.sh, "cp --recursive --dereference --parents {path} {root}").quiet().run()?)
    }

    /// Adds a program or a shared library, and the libraries that it links.
    pub(crate) fn add_binary(&self, path: &Path) -> Result<()> {
        self.add_file(path)?;
        let linked = cmd!(self.sh, "ldd {path}").read()?;
        let mut libraries = linked.split_whitespace().filter(|word| word.starts_with('/'));
        libraries.try_for_each(|library| self.add_file(Path::new(library)))
    }

    /// Adds a test binary, to run one test at a time with `env` and `args`.
    pub(crate) fn add_test(
        &mut self,
        path: &Path,
        env: &[(&str, &str)],
        args: &[&str],
    ) -> Result<()> {
        self.add_program(path, env, &[&["--test-threads=1"], args].concat())
    }

    /// Adds a program, which must succeed with `env` and `args`.
    pub(crate) fn add_program(
        &mut self,
        path: &Path,
        env: &[(&str, &str)],
        args: &[&str],
    ) -> Result<()> {
        self.add_binary(path)?;
        let settings = env.iter().map(|(name, value)| format!("{name}={value}"));
        let command = settings
            .chain([path.display().to_string()])
            .chain(args.iter().map(|&arg| arg.to_owned()))
            .map(|word| format!("'{}'", word.replace('\'', r"'\''")));
        // Through a pipe, so that tests write no escape codes for the serial terminal.
        let command = command.collect::<Vec<_>>().join(" ");
        Ok(writeln!(self.script, "(set -o pipefail; env {command} 2>&1 | cat) || verdict=failed")?)
    }

    /// Boots it, shows its console, and fails unless every test binary passed.
    pub(crate) fn boot(self) -> Result<()> {
        let (sh, busybox, init) = (self.sh, self.busybox(), self.inside("/init"));
        sh.write_file(&init, format!("{}echo \"the guest $verdict\"\npoweroff -f\n", self.script))?;
        cmd!(sh, "chmod +x {init}").quiet().run()?;
        let initrd = self.folder.join("initrd.cpio");
        {
            let _root = sh.push_dir(self.inside("/"));
            let files = cmd!(sh, "find .").read()?;
            cmd!(sh, "{busybox} cpio -o -H newc -F {initrd}").stdin(files).quiet().run()?;
        }

        let _tools = sh.push_dir(self.folder.join("tools"));
        let kernel = sh.read_dir("boot")?.pop().context("the kernel's package holds no kernel")?;
        let machine = MACHINE.split_whitespace();
        let qemu = cmd!(sh, "timeout --foreground 900 usr/bin/qemu-system-x86_64 {machine...}")
            .args(["-L", "usr/share/qemu", "-L", "usr/share/seabios", "-append", BOOT_OPTIONS])
            .args([Path::new("-kernel"), &kernel, Path::new("-initrd"), &initrd])
            .env("LD_LIBRARY_PATH", "usr/lib/x86_64-linux-gnu:lib/x86_64-linux-gnu")
            .env("QEMU_MODULE_DIR", "usr/lib/x86_64-linux-gnu/qemu");
        let mut qemu = Command::from(qemu).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let console = BufReader::new(qemu.stdout.take().context("the guest has no console")?);
        let mut has_passed = false;
        for line in console.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).replace('\r', "");
            has_passed |= line.contains("the guest passed");
            println!("{line}");
        }
        let status = qemu.wait()?;
        ensure!(has_passed, "the guest failed (QEMU: {status})");
        Ok(())
    }

    fn inside(&self, path: &str) -> PathBuf {
        self.folder.join("root").join(path.trim_start_matches('/'))
    }

    fn busybox(&self) -> PathBuf {
        self.folder.join("tools/bin/busybox")
    }
}

fn module(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("tools/modules/{name}.ko"))
}

/// Unpacks the packages into `folder/tools`. Installing QEMU instead would make apt remove a newer
/// `qemu-utils`.
fn fetch(sh: &Shell, folder: &Path) -> Result<()> {
    let downloads = folder.join("downloads");
    sh.remove_path(&downloads)?;
    let _downloads = sh.push_dir(sh.create_dir(&downloads)?);
    if download(sh).is_err() {
        // The lists of packages are missing or stale.
        cmd!(sh, "apt-get update -qq").run()?;
        download(sh)?;
    }
    for package in sh.read_dir(".")? {
        if package.file_name().is_some_and(|name| name.to_string_lossy().starts_with("linux-")) {
            unpack_kernel(sh, &package)?;
        } else {
            cmd!(sh, "dpkg-deb -x {package} tools").quiet().run()?;
        }
    }
    for compressed in sh.read_dir("tools/modules")? {
        cmd!(sh, "tools/bin/busybox unxz {compressed}").quiet().run()?;
    }
    sh.remove_path(folder.join("tools"))?;
    std::fs::rename(downloads.join("tools"), folder.join("tools"))?;
    Ok(sh.remove_path(&downloads)?)
}

/// Takes only the image and the [`MODULES`], into `tools/boot` and `tools/modules`.
fn unpack_kernel(sh: &Shell, package: &Path) -> Result<()> {
    let archive = cmd!(sh, "dpkg-deb --fsys-tarfile {package}").output()?.stdout;
    let tools = sh.create_dir("tools")?;
    let modules = MODULES.map(|(name, _)| format!("*/{name}.ko.xz"));
    let flatten = "--transform=s,.*/kernel/.*/,modules/,";
    let tar = cmd!(sh, "tar -x -C {tools} {flatten} --wildcards ./boot/vmlinuz-* {modules...}");
    Ok(tar.stdin(archive).quiet().run()?)
}

fn download(sh: &Shell) -> Result<()> {
    let second_words = |text: String, first: &str| -> Vec<String> {
        let rest = text.lines().filter_map(|line| line.trim_start().strip_prefix(first));
        rest.filter_map(|rest| Some(rest.split_whitespace().next()?.to_owned())).collect()
    };
    let kernel = second_words(cmd!(sh, "apt-cache depends {KERNEL}").read()?, "Depends: ");
    let plan = cmd!(sh, "apt-get --simulate install --no-install-recommends qemu-system-x86");
    let missing = second_words(plan.read()?, "Inst ");
    let sandbox = "APT::Sandbox::User=root";
    Ok(cmd!(sh, "apt-get download -qq -o {sandbox} {PACKAGES...} {missing...} {kernel...}")
        .run()?)
}
