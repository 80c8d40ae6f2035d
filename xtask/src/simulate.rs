//! `cargo xtask conformance --simulate`: the suite on every profile of the simulated drivers.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sim_core::launch::{ACL, CUDA, Driver, Profile};

use crate::conformance::{self, Args, Failed};
use crate::opencl;
use crate::project::Project;
use crate::test::{self, Outcome};

const COUNTS: [&str; 3] = ["passed", "failed", "skipped"];

/// What one process of the suite runs on.
pub(crate) struct Machine {
    pub(crate) driver: &'static str,
    pub(crate) profile: &'static str,
    pub(crate) about: &'static str,
    /// The backend to check, or `None` for the copies between all of them.
    pub(crate) backend: Option<&'static str>,
    pub(crate) environment: Vec<(&'static str, OsString)>,
}

impl Machine {
    fn title(&self) -> String {
        format!("simulated {} profile {}", self.driver, self.profile)
    }
}

/// The variables that make a process load `profile`, after building its driver.
pub(crate) fn environment(
    project: &Project,
    driver: &Driver,
    profile: &Profile,
) -> Result<[(&'static str, OsString); 2]> {
    let library = project.library(driver.package)?;
    Ok(driver.environment(profile, library.parent().unwrap_or(&project.target))?)
}

/// A step of `cargo xtask test`.
pub(crate) fn step(project: &Project, _: &test::Args) -> Result<Outcome> {
    if !cfg!(target_os = "linux") {
        return Ok(Outcome::Skipped("the simulated drivers run only on Linux".into()));
    }
    run_on(project, &Args::default(), &profiles(project, &[&ACL, &CUDA])?).map(|()| Outcome::Passed)
}

pub(crate) fn run(project: &Project, args: &Args) -> Result<()> {
    let machines = match args.backend.as_deref() {
        None => {
            let mut machines = profiles(project, &[&ACL, &CUDA])?;
            machines.extend(opencl::malis(project)?);
            machines.push(opencl::all_vendors(project)?);
            machines
        }
        Some("opencl") => opencl::malis(project)?,
        Some(backend) => {
            let driver = Driver::of(backend).with_context(|| {
                format!("there is no simulator for {backend}; use ascend, cuda or opencl, or drop --simulate")
            })?;
            profiles(project, &[driver])?
        }
    };
    run_on(project, args, &machines)
}

fn profiles(project: &Project, drivers: &[&Driver]) -> Result<Vec<Machine>> {
    let mut machines = Vec::new();
    for driver in drivers {
        for profile in driver.profiles {
            machines.push(Machine {
                driver: driver.name,
                profile: profile.name,
                about: profile.about,
                backend: Some(driver.backend),
                environment: environment(project, driver, profile)?.into(),
            });
        }
    }
    Ok(machines)
}

/// Runs the suite on each machine, and adds the counts up.
pub(crate) fn run_on(project: &Project, args: &Args, machines: &[Machine]) -> Result<()> {
    let reports = machines.iter().map(|machine| run_profile(project, args, machine));
    let reports = reports.collect::<Result<Vec<_>>>()?;
    let total = |count| reports.iter().filter_map(|report| report[count].as_u64()).sum::<u64>();
    let [passed, failed, skipped] = COUNTS.map(total);
    if args.json {
        let all = json!({
            "simulated": true,
            "profiles": reports,
            "passed": passed,
            "failed": failed,
            "skipped": skipped,
        });
        println!("{all:#}");
    } else {
        println!("== all {} simulated profiles", reports.len());
        println!("{passed} passed, {failed} failed, {skipped} skipped");
    }
    if failed == 0 { Ok(()) } else { Err(Failed.into()) }
}

/// Runs the suite on one profile, and returns its report, or with text output just the counts.
fn run_profile(project: &Project, args: &Args, machine: &Machine) -> Result<Value> {
    if !args.json {
        println!("== {}: {}", machine.title(), machine.about);
    }
    let has = |name| args.options.iter().any(|option| option.starts_with(name));
    let run = |choice| run_process(project, args, machine, choice);
    if machine.backend.is_none() && !has("--filter") {
        return run(Some("--filter=pairs/"));
    }
    if has("--filter") || has("--exclude") || machine.backend.and_then(Driver::of).is_none() {
        return run(None);
    }
    // A simulator cannot check for leaks once a device is lost, so those cases get their own process.
    let mut report = run(Some("--exclude=failure/"))?;
    let failures = run(Some("--filter=failure/"))?;
    for count in COUNTS {
        let both = [&report, &failures].map(|part| part[count].as_u64().unwrap_or(0));
        report[count] = both.iter().sum::<u64>().into();
    }
    if let Some(Value::Array(cases)) = report.get_mut("cases") {
        cases.extend(failures["cases"].as_array().into_iter().flatten().cloned());
    }
    Ok(report)
}

/// Runs the suite once, with one more option to choose its cases.
fn run_process(
    project: &Project,
    args: &Args,
    machine: &Machine,
    choice: Option<&str>,
) -> Result<Value> {
    let options = args.options.iter().map(String::as_str).chain(choice).map(Into::into).collect();
    let backend = machine.backend.map(str::to_owned);
    let one = Args { backend, json: args.json, simulate: false, options };
    let mut command = Command::from(conformance::command(project, &one)?);
    command.envs(machine.environment.clone()).stdout(Stdio::piped());

    let mut child = command.spawn()?;
    let output = BufReader::new(child.stdout.take().context("the suite has no output")?);
    let mut report = json!({});
    if args.json {
        report = serde_json::from_reader(output).unwrap_or(report);
    } else {
        for line in output.lines() {
            let line = line?;
            report = counts(&line).unwrap_or(report);
            println!("{line}");
        }
    }
    let status = child.wait()?;

    // A simulator judges the process as it exits, after the suite has counted its cases.
    if !status.success() && report["failed"].as_u64().unwrap_or(0) == 0 {
        eprintln!("FAIL  {}: memhal conformance ended with {status}", machine.title());
        report["failed"] = 1.into();
    }
    report["backend"] = machine.backend.into();
    report["profile"] = machine.profile.into();
    Ok(report)
}

/// Reads `N passed, N failed, N skipped`.
fn counts(line: &str) -> Option<Value> {
    let mut parts = line.split(", ");
    let count = |name: &str| {
        let count: u64 = parts.next()?.strip_suffix(name)?.trim_end().parse().ok()?;
        Some((name.to_owned(), count.into()))
    };
    COUNTS.into_iter().map(count).collect::<Option<_>>().map(Value::Object)
}
