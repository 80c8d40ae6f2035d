//! The rows about waiting for a kernel, and about not waiting for one.

use std::sync::{Arc, OnceLock, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cpu_time::ProcessTime;
use cudarc::driver::{CudaStream, result, sys};
use memhal::{AllocOptions, Capabilities, Device, Kind, Mem};

use super::cuda_kernels::{Kernels, Occupancy};
use super::race::{Bench, Case};
use super::report::time;
use super::samples::Samples;
use super::{GIB, MIB, load};

pub(super) fn rows(
    bench: &mut Bench,
    device: &Device,
    theirs: &CudaStream,
    kernels: &Kernels,
) -> Result<()> {
    for (memory, shape, size, needs) in [
        (Memory::Attached, "attached", 4 * MIB, Capabilities::ATTACH_HOST),
        (Memory::Dedicated, "dedicated", 4 * MIB, Capabilities::empty()),
        (Memory::Managed, "managed", 4 * MIB, Capabilities::MANAGED),
        (Memory::Pinned, "pinned, above the idle limit", GIB, Capabilities::empty()),
    ] {
        if device.info().has(needs) && bench.wants("drop-beside-kernel", device, size) {
            let case = Case::new(
                "drop-beside-kernel",
                device,
                size,
                &["the driver's free on another thread"],
            );
            drop_beside_kernel(
                bench,
                Case { shape: Some(shape), ..case },
                memory,
                theirs,
                kernels,
            )?;
        }
    }
    awaiting(bench, device, kernels)
}

#[derive(Clone, Copy)]
enum Memory {
    Attached,
    Dedicated,
    Managed,
    Pinned,
}

impl Memory {
    fn allocate(self, device: &Device, size: usize) -> Result<Mem<u8>> {
        Ok(match self {
            Memory::Attached => {
                let mut mem = Mem::try_from(vec![1u8; size])?;
                mem.attach(device)?;
                mem
            }
            Memory::Dedicated => device.alloc(size, AllocOptions::new(Kind::Device).dedicated())?,
            Memory::Managed => device.alloc(size, Kind::Managed)?,
            Memory::Pinned => device.alloc(size + MIB, Kind::Pinned)?,
        })
    }

    /// Gets such memory from the driver, and returns what frees it.
    fn allocate_raw(self, size: usize) -> Result<Box<dyn FnOnce() -> sys::CUresult + Send>> {
        // SAFETY: each allocation is freed once, by its own call, and the vector outlives its registration.
        unsafe {
            Ok(match self {
                Memory::Attached => {
                    let mut vector = vec![1u8; size];
                    sys::cuMemHostRegister_v2(vector.as_mut_ptr().cast(), size, 0).result()?;
                    Box::new(move || sys::cuMemHostUnregister(vector.as_mut_ptr().cast()))
                }
                Memory::Dedicated => {
                    let address = result::malloc_sync(size)?;
                    Box::new(move || sys::cuMemFree_v2(address))
                }
                Memory::Managed => {
                    let address =
                        result::malloc_managed(size, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)?;
                    Box::new(move || sys::cuMemFree_v2(address))
                }
                Memory::Pinned => {
                    let address = result::malloc_host(size, 0)?.expose_provenance();
                    Box::new(move || {
                        sys::cuMemFreeHost(std::ptr::with_exposed_provenance_mut(address))
                    })
                }
            })
        }
    }
}

/// The longest of the drop and of the small copies in the 50 ms after it, beside a kernel that memhal
/// knows nothing of.
fn drop_beside_kernel(
    bench: &mut Bench,
    case: Case<'_>,
    memory: Memory,
    theirs: &CudaStream,
    kernels: &Kernels,
) -> Result<()> {
    let device = case.device;
    let mut small = device.upload(&[0u8; 4096])?;
    let mut longest_call = |free: &mut dyn FnMut()| -> Result<Samples> {
        // SAFETY: the stream is live, and its context current.
        unsafe {
            kernels.spin(theirs.cu_stream(), Duration::from_millis(100), Occupancy::OneThread)?
        };
        let start = Instant::now();
        free();
        let mut longest = start.elapsed();
        while start.elapsed() < Duration::from_millis(50) {
            let call = Instant::now();
            small.copy_from_slice(&[1; 4096])?;
            longest = longest.max(call.elapsed());
        }
        theirs.synchronize()?;
        let mut samples = Samples::default();
        samples.push(longest);
        Ok(samples)
    };
    let mut mem = Some(memory.allocate(device, case.bytes)?);
    let ours = longest_call(&mut || mem = None)?;
    device.trim()?;
    let mut free = Some(memory.allocate_raw(case.bytes)?);
    let baseline = std::thread::scope(|scope| -> Result<Samples> {
        let mut thread = None;
        let samples = longest_call(&mut || {
            thread = free.take().map(|free| {
                scope.spawn(|| {
                    Ok(kernels.context.bind_to_thread().and_then(|()| free().result())?)
                })
            });
        });
        thread.map_or(Ok(()), load::join).and(samples)
    })?;
    bench.add(case, &ours, &baseline);
    Ok(())
}

/// Notes the clock and the processor time when the first of its tasks is woken.
struct FirstWake {
    at: OnceLock<(Instant, ProcessTime)>,
    thread: Thread,
}

impl Wake for FirstWake {
    fn wake(self: Arc<Self>) {
        if self.at.get().is_none() {
            _ = self.at.set((Instant::now(), ProcessTime::now()));
            self.thread.unpark();
        }
    }
}

/// The time from starting a 10 ms kernel until the first of 10,000 tasks that await it is woken.
fn awaiting(bench: &mut Bench, device: &Device, kernels: &Kernels) -> Result<()> {
    const NAME: &str = "await";
    const TASKS: usize = 10_000;
    if !bench.wants(NAME, device, 0) {
        return Ok(());
    }
    let stream = device.stream()?;
    let launch = || -> Result<_> {
        // The kernel starts only once the gate is dropped, so that the tasks are all waiting by then.
        let (gate, opened) = mpsc::channel::<()>();
        stream.launch(|launch| launch.call(move || _ = opened.recv()))?;
        // SAFETY: the stream is live, and its context current.
        unsafe {
            kernels.spin(stream.as_raw().cast(), Duration::from_millis(10), Occupancy::OneThread)?
        };
        Ok((gate, stream.record()?))
    };
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    let (mut busy, mut waited) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..40 {
        let (gate, event) = launch()?;
        std::thread::sleep(Duration::from_millis(5));
        let start = Instant::now();
        drop(gate);
        event.synchronize()?;
        theirs.push(start.elapsed());

        let first = Arc::new(FirstWake { at: OnceLock::new(), thread: std::thread::current() });
        let waker = Waker::from(Arc::clone(&first));
        let (gate, event) = launch()?;
        let mut tasks: Vec<_> = (0..TASKS).map(|_| Box::pin((&event).into_future())).collect();
        let task = &mut Context::from_waker(&waker);
        let pending =
            tasks.iter_mut().map(|it| it.as_mut().poll(task)).filter(|it| it.is_pending());
        ensure!(pending.count() == TASKS, "a task did not wait for the kernel");
        let (cpu, start) = (ProcessTime::try_now()?, Instant::now());
        drop(gate);
        let (woken, cpu_then) = loop {
            match first.at.get() {
                Some(&at) => break at,
                None => std::thread::park(),
            }
        };
        ours.push(woken - start);
        busy += cpu_then.as_duration().saturating_sub(cpu.as_duration());
        waited += woken - start;
    }
    let case = Case::new(NAME, device, 0, &["cuEventSynchronize, which spins"]);
    let row = bench.add(Case { shape: Some("10000 tasks"), ..case }, &ours, &theirs);
    let (late, share) = (row.seconds - row.baseline_seconds, busy.div_duration_f64(waited));
    row.note = Some(format!("{} late, for {:.1}% of a core", time(late), share * 100.0));
    Ok(())
}
