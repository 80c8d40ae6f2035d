//! `cargo xtask acl-headers`: checks the Ascend binding, and the simulated ACL, against the
//! vendor's headers.
//!
//! Both declare ACL's types, constants and functions under the vendor's names. Each declaration
//! becomes an assertion in C++, which a compiler checks. The headers' licence keeps them out of this
//! repository, so they are taken from the `torch-npu` wheel, of which nothing is run.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::cmd;

use crate::project::Project;

const WHEEL: &str = "torch-npu==2.14.0";
const SOURCES: [(&str, &str); 2] =
    [("the binding", "crates/hal-ascend/src/driver"), ("the simulator", "crates/sim/acl/src")];
/// The headers make each a `void *`, so that two swapped arguments would pass unnoticed.
const HANDLES: [&str; 3] = ["aclrtContext", "aclrtStream", "aclrtEvent"];
/// Functions that are newer than the wheel's headers. They are checked only against headers that
/// have them.
const NEWER: [&str; 1] = ["aclrtExceptionInfoCallbackRegister"];
/// Mistakes that the check must catch, or it proves nothing.
const CONTROLS: [&str; 3] = [
    "fn aclrtStreamWaitEvent(event: aclrtEvent, stream: aclrtStream)",
    "const ACL_HOST: aclrtRunMode = 0;",
    "type aclrtMemcpyKind = u64;",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The include folder of an installed CANN [default: download the headers with pip]
    #[arg(long, value_name = "FOLDER")]
    include: Option<PathBuf>,
}

pub(crate) fn run(project: &Project, args: &Args) -> Result<()> {
    let include = match &args.include {
        Some(include) => std::path::absolute(include)?,
        None => download(project)?,
    };
    let header = project.sh.read_file(include.join("acl/acl_rt.h"))?;
    for (name, folder) in SOURCES {
        let files = project.sh.read_dir(folder)?.into_iter().map(|file| project.sh.read_file(file));
        let mut assertions = assertions(&files.collect::<Result<String, _>>()?)?;
        for function in NEWER.into_iter().filter(|&function| !header.contains(function)) {
            println!("{name}: these headers are too old to check {function}");
            assertions.retain(|assertion| !assertion.contains(function));
        }
        ensure!(!assertions.is_empty(), "{folder} declares nothing of ACL's");
        if let Some(complaints) = compile(project, &include, &assertions)? {
            bail!("{name} disagrees with the headers:\n{complaints}");
        }
        println!("{name}: {} types, constants and functions agree", assertions.len());
    }
    for control in CONTROLS {
        let is_caught = compile(project, &include, &assertions(control)?)?.is_some();
        ensure!(is_caught, "the check did not catch the mistake in `{control}`");
    }
    Ok(())
}

fn download(project: &Project) -> Result<PathBuf> {
    let (sh, folder) = (&project.sh, project.target.join("acl-headers").join(WHEEL));
    let include = folder.join("torch_npu/include");
    if !include.join("acl/acl_rt.h").exists() {
        let wheels = sh.create_temp_dir()?;
        let wheels = wheels.path();
        // The headers are the same in every wheel, so this asks for one that is known to exist.
        cmd!(
            sh,
            "python3 -m pip download --quiet --no-deps --only-binary=:all: --dest {wheels} {WHEEL}"
        )
        .args(["--python-version", "3.11", "--platform", "manylinux_2_28_x86_64"])
        .run()
        .context("install python3 and pip, or pass --include")?;
        let wheel = sh.read_dir(wheels)?.pop().context("pip downloaded nothing")?;
        cmd!(sh, "python3 -m zipfile --extract {wheel} {folder}").run()?;
    }
    Ok(include)
}

/// What the compiler says against the assertions, if anything.
fn compile(project: &Project, include: &Path, assertions: &[String]) -> Result<Option<String>> {
    let headers = ["acl/acl_rt.h", "acl/error_codes/rt_error_codes.h"];
    let source =
        headers.map(|header| format!("#include <{header}>\n")).concat() + &assertions.join("\n");
    let mut source = cmd!(project.sh, "c++ -E -P -I {include} -x c++ -").stdin(source).read()?;
    for handle in HANDLES {
        let distinct = format!("typedef struct {handle}_ *{handle};");
        for spelling in ["void *", "void* "] {
            source = source.replace(&format!("typedef {spelling}{handle};"), &distinct);
        }
    }
    let compiler = cmd!(project.sh, "c++ -fsyntax-only -w -x c++ -").stdin(source);
    let output = compiler.ignore_status().output()?;
    Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned()))
}

/// An assertion in C++ for each of ACL's items that `rust` declares.
fn assertions(rust: &str) -> Result<Vec<String>> {
    let after = |keyword: &'static str, prefix: &'static str| {
        rust.split(keyword).skip(1).filter(move |item| item.starts_with(prefix))
    };
    let assert = |name: &str, condition: String| format!("static_assert({condition}, \"{name}\");");
    let same = |a: &str, b: &str| format!("__is_same({a}, {b})");
    let mut all = Vec::new();
    for item in after("const ", "ACL_") {
        let (name, value) = definition(item)?;
        let name = name.split(':').next().unwrap_or(name);
        all.push(assert(name, format!("{name} == {}", value.replace('_', ""))));
    }
    for item in after("type ", "acl") {
        let (name, value) = definition(item)?;
        all.push(assert(
            name,
            match value.split_once("fn") {
                Some((_, list)) => same(name, &format!("void (*)({})", parameters(list)?.0)),
                None => format!("sizeof({name}) == sizeof({})", c_type(value)),
            },
        ));
    }
    for item in after("fn ", "acl") {
        let name = item.split('(').next().unwrap_or(item);
        let (parameters, rest) = parameters(item)?;
        let result =
            rest.trim_start().strip_prefix("->").and_then(|it| it.split([';', '{']).next());
        let prototype = format!("{} ({parameters})", c_type(result.unwrap_or("aclError")));
        all.push(assert(name, same(&format!("decltype({name})"), &prototype)));
    }
    Ok(all)
}

/// The two sides of `name = value;`.
fn definition(item: &str) -> Result<(&str, &str)> {
    let definition = item.split(';').next().and_then(|definition| definition.split_once('='));
    definition
        .map(|(name, value)| (name.trim(), value.trim()))
        .with_context(|| format!("cannot read `{item:.60}`"))
}

/// The first list of parameters in `item`, in C, and what follows it. The simulator's own first
/// parameter has no type, and is left out.
fn parameters(item: &str) -> Result<(String, &str)> {
    let list = item.split_once('(').and_then(|(_, rest)| rest.split_once(')'));
    let (list, rest) = list.with_context(|| format!("cannot read `{item:.60}`"))?;
    let types = list.split(',').filter_map(|parameter| parameter.split_once(':'));
    let types: Vec<_> = types.map(|(_, rust)| c_type(rust)).collect();
    Ok((if types.is_empty() { "void".into() } else { types.join(", ") }, rest))
}

fn c_type(rust: &str) -> String {
    match rust.trim().split_once(' ') {
        Some(("*mut", pointee)) => format!("{} *", c_type(pointee)),
        Some(("*const", pointee)) => format!("{} const *", c_type(pointee)),
        _ => match rust.trim() {
            "c_void" => "void",
            "c_char" => "char",
            "f32" => "float",
            "i32" => "int32_t",
            "u32" => "uint32_t",
            "u64" => "uint64_t",
            "usize" => "size_t",
            vendors => vendors,
        }
        .into(),
    }
}
