//! The simulators themselves: each is called directly, and must be as hostile as it claims.

use std::ptr::with_exposed_provenance;

use sim_core::launch::{ACL, CUDA, Driver};

use crate::rig::{BOTH, Scenario, Setup, Sim, out};

const LEN: usize = 1 << 20;

/// What a program has made on device 0 by the time that it breaks a rule.
struct Program<'a> {
    sim: &'a Sim,
    device: usize,
    pinned: usize,
    streams: [usize; 2],
}

impl<'a> Program<'a> {
    fn start(sim: &'a Sim) -> Self {
        sim.enter(0);
        Self {
            sim,
            device: sim.create(sim.either("aclrtMalloc", "cuMemAlloc_v2"), [LEN, 0]),
            pinned: sim.create(sim.either("aclrtMallocHost", "cuMemHostAlloc"), [LEN, 0]),
            streams: [0, 1]
                .map(|_| sim.create(sim.either("aclrtCreateStream", "cuStreamCreate"), [1, 0])),
        }
    }

    /// Queues a copy. Only ACL takes the direction.
    fn copy(&self, dst: usize, src: usize, len: usize, kind: usize, stream: usize) -> i32 {
        match self.sim.backend() {
            "ascend" => self
                .sim
                .try_call("aclrtMemcpyAsync", [dst, len, src, len, kind, self.streams[stream]]),
            _ => self.sim.try_call("cuMemcpyAsync", [dst, src, len, self.streams[stream]]),
        }
    }

    fn download(&self, stream: usize) -> i32 {
        self.copy(self.pinned, self.device, LEN, 2, stream)
    }

    fn free(&self, address: usize) -> i32 {
        self.sim.try_call(self.sim.either("aclrtFree", "cuMemFree_v2"), [address])
    }

    fn synchronize(&self, stream: usize) {
        let function = self.sim.either("aclrtSynchronizeStream", "cuStreamSynchronize");
        self.sim.call(function, [self.streams[stream]]);
    }

    fn finish(self) {
        let sim = self.sim;
        assert_eq!(self.free(self.device), 0);
        sim.call(sim.either("aclrtFreeHost", "cuMemFreeHost"), [self.pinned]);
        for stream in self.streams {
            sim.call(sim.either("aclrtDestroyStream", "cuStreamDestroy_v2"), [stream]);
        }
        sim.leave(0);
    }
}

/// What the simulator must say, and a misstep that returns its last call's code.
type Misstep = (&'static str, fn(&Program<'_>) -> i32);

const ON_BOTH: &[Misstep] = &[
    ("a race", |it| it.download(0) | it.download(1)),
    ("a race", |it| it.download(0) | it.free(it.device)),
    ("not a live allocation", |it| it.free(it.device) | it.free(it.device)),
    ("wrong call", |it| it.free(it.pinned)),
    ("was freed", |it| it.free(it.device) | it.download(0)),
    ("past the end", |it| it.copy(it.pinned, it.device + 64, LEN, 2, 0)),
    ("overlap", |it| it.copy(it.device, it.device + 64, 128, 3, 0)),
    ("no context", |it| std::thread::scope(|scope| scope.spawn(|| it.download(0)).join().unwrap())),
    ("another context", |it| {
        it.sim.enter(1);
        it.sim.try_call(it.sim.either("aclrtDestroyStream", "cuStreamDestroy_v2"), [it.streams[0]])
    }),
    ("peer access", |it| {
        it.sim.enter(1);
        let far = it.sim.create(it.sim.either("aclrtMalloc", "cuMemAlloc_v2"), [64, 0]);
        it.sim.enter(0);
        it.copy(far, it.device, 64, 3, 0)
    }),
];

const ON_ACL: &[Misstep] = &[
    ("multiple of 64", |it| it.copy(it.pinned + 32, it.device, 64, 2, 0)),
    ("host to host", |it| it.copy(it.pinned, it.pinned + 64, 64, 0, 0)),
    ("pageable", |it| it.copy(out(&mut [0u8; 128]).next_multiple_of(64), it.device, 64, 2, 0)),
    ("the addresses make it 2", |it| it.copy(it.pinned, it.device, 64, 1, 0)),
    ("count is 0", |it| it.copy(it.pinned, it.device, 0, 2, 0)),
    ("exceed", |it| it.sim.try_call("aclrtMemcpy", [it.pinned, 63, it.device, 64, 2])),
    ("destMax is more", |it| it.sim.try_call("aclrtMemcpy", [it.pinned + 1, LEN, it.device, 1, 2])),
    ("a race", |it| it.download(0) | it.sim.try_call("aclrtMemset", [it.device, 1, 0, 1])),
    ("did not allocate", |it| it.sim.try_call("aclrtMemset", [out(&mut 0u8), 1, 0, 1])),
    ("start a page", |it| it.sim.try_call("aclrtHostRegisterV2", [it.pinned, 4096, 2])),
    ("context is null", |it| it.sim.try_call("aclrtSetCurrentContext", [0])),
    ("more resets", |it| it.sim.try_call("aclrtResetDevice", [1])),
    ("default context", |it| it.sim.try_call("aclrtDestroyContext", [it.sim.current_context()])),
    ("a race", |it| {
        it.download(0) | it.sim.try_call("aclrtMemsetAsync", [it.pinned, 1, 0, 1, it.streams[0]])
    }),
    ("ACL_EVENT_SYNC", |it| {
        let event = it.sim.create("aclrtCreateEventWithFlag", [8, 0]);
        it.sim.try_call("aclrtStreamWaitEvent", [it.streams[0], event])
    }),
    ("would block", |it| {
        let record = || [it.sim.create("aclrtCreateEvent", [0, 0]), it.streams[0]];
        (0..1023).for_each(|_| it.sim.call("aclrtRecordEvent", record()));
        it.sim.try_call("aclrtRecordEvent", record())
    }),
];

const ON_CUDA: &[Misstep] = &[
    ("size is 0", |it| it.sim.try_call("cuMemAlloc_v2", [out(&mut 0usize), 0])),
    ("no registration", |it| it.sim.try_call("cuMemHostUnregister", [it.pinned])),
    ("default pool", |it| it.sim.try_call("cuDeviceGetDefaultMemPool", [out(&mut 0usize), 0])),
    ("default pool", |it| {
        it.sim.try_call("cuMemAllocAsync", [out(&mut 0usize), 64, it.streams[0]])
    }),
    ("not mapped", |it| {
        it.copy(it.sim.create("cuMemAddressReserve", [2 << 20, 0]), it.device, 1, 3, 0)
    }),
    ("invalidates a graph capture", |it| {
        it.sim.call("cuStreamBeginCapture_v2", [it.streams[0], 0]);
        it.free(it.device)
    }),
];

fn missteps(backend: &str) -> impl Iterator<Item = &'static Misstep> {
    ON_BOTH.iter().chain(if backend == ACL.backend { ON_ACL } else { ON_CUDA })
}

#[test]
fn a_broken_rule_is_refused_and_fails_the_run() {
    let scenario = Scenario::new(|sim| {
        let misstep = missteps(sim.backend()).nth(sim.case.parse().unwrap()).unwrap().1;
        assert_ne!(misstep(&Program::start(sim)), 0);
        assert_eq!(sim.count("violations"), 1);
        eprintln!("refused once");
        Ok(())
    });
    let profiles: [(&Driver, _); 2] = [(&ACL, "inference"), (&CUDA, "peers")];
    for (driver, profile) in profiles {
        for (index, (complaint, _)) in missteps(driver.backend).enumerate() {
            let profile = if complaint.contains("page") { "a2" } else { profile };
            let outcome = scenario.run(&Setup::new(driver, profile).case(index));
            outcome.assert_caught(complaint);
            outcome.assert_caught("refused once");
        }
    }
}

#[test]
fn a_violation_or_a_leak_alone_fails_the_run() {
    let scenario = Scenario::new(|sim| {
        let program = Program::start(sim);
        match &*sim.case {
            "1 violations" => assert_ne!(program.free(0), 0),
            "an event" => _ = sim.create(sim.either("aclrtCreateEvent", "cuEventCreate"), [0, 0]),
            "64 bytes" => _ = sim.create(sim.either("aclrtMalloc", "cuMemAlloc_v2"), [64, 0]),
            _ => {}
        }
        program.finish();
        Ok(())
    });
    scenario.passes_on_both();
    for driver in BOTH {
        for complaint in ["1 violations", "an event", "64 bytes"] {
            scenario.run(&Setup::best(driver).case(complaint)).assert_caught(complaint);
        }
    }
}

#[test]
fn the_cpu_faults_on_a_device_address() {
    let scenario = Scenario::new(|sim| {
        let address = Program::start(sim).device;
        let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the read is meant to end this process, which exists for nothing else.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &no_core);
            with_exposed_provenance::<u8>(address).read_volatile();
        }
        Ok(())
    });
    for outcome in BOTH.map(|driver| scenario.run(&Setup::best(driver))) {
        assert!(outcome.has_faulted(), "{outcome}");
    }
}

#[test]
fn fresh_memory_is_poisoned_and_work_waits_to_be_asked_for() {
    Scenario::new(|sim| {
        let program = Program::start(sim);
        let pinned = std::ptr::with_exposed_provenance_mut::<u8>(program.pinned);
        // SAFETY: the bytes are pinned memory, which the simulator touches only during its calls.
        let ends = || unsafe { [0, LEN / 2, LEN - 1].map(|at| pinned.add(at).read_volatile()) };
        // SAFETY: as above.
        unsafe { pinned.write_bytes(0, LEN) };
        assert_eq!(program.download(0), 0);
        program.synchronize(1);
        assert_eq!(ends(), [0; 3]);
        program.synchronize(0);
        assert_eq!(ends(), [0xD7; 3]);
        program.finish();
        Ok(())
    })
    .passes_on(BOTH.map(|driver| Setup::best(driver).seed(0)));
}
