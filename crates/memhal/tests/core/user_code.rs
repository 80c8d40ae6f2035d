//! The application's code, on memhal's threads and inside its calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use memhal::{Access, Device, ErrorKind, Kind};

use crate::observing::listening;
use crate::{card, stall};

/// A panic's payload whose drop panics, so many times over.
struct Bomb(u8);

impl Drop for Bomb {
    fn drop(&mut self) {
        if self.0 > 0 {
            std::panic::panic_any(Bomb(self.0 - 1));
        }
    }
}

#[test]
fn a_host_function_that_panics_fails_its_stream_whatever_the_payload_does() {
    let (device, _) = card::open();
    let (stream, other) = (device.stream().unwrap(), device.stream().unwrap());
    for depth in 0..3 {
        let (mut written, mut copied) =
            (device.upload(&[1u8]).unwrap(), device.upload(&[1u8]).unwrap());
        let gate = stall(&stream);
        stream
            .launch(|launch| {
                launch.write(&mut written)?;
                launch.call(move || std::panic::panic_any(Bomb(depth)))
            })
            .unwrap();
        other.copy(&mut copied, &written).unwrap();
        drop(gate);
        assert!(stream.synchronize().unwrap_err().to_string().contains("panicked"));
        assert!(written.to_vec().is_err() && copied.to_vec().is_err());
        assert!(other.synchronize().is_err());
        stream.fill(&mut written, 2).unwrap();
        assert_eq!(written.to_vec().unwrap(), [2]);
    }
}

#[test]
fn a_host_function_that_would_wait_gets_an_error() {
    let stream = Arc::new(card::open().0.stream().unwrap());
    let ((answer, answered), inner) = (mpsc::channel(), Arc::clone(&stream));
    let wait = move || answer.send(inner.synchronize()).unwrap();
    stream.launch(|launch| launch.call(wait)).unwrap();
    assert_eq!(answered.recv().unwrap().unwrap_err().kind(), ErrorKind::InvalidArgument);
    stream.synchronize().unwrap();
}

/// A debug build also checks that the subscriber's own calls keep the lock order.
#[test]
fn a_subscriber_may_use_the_device_that_is_logging() {
    for device in [card::open().0, Device::from_backend(hal_host::open()).unwrap()] {
        let (heard, inner) = (Arc::new(AtomicUsize::new(0)), device.clone());
        let count = Arc::clone(&heard);
        let use_device = move |_| {
            count.fetch_add(1, SeqCst);
            inner.upload(&[1u8; 64]).unwrap();
        };
        listening(use_device, || {
            assert_eq!(device.upload(&vec![1u8; 40 << 20]).unwrap().to_vec().unwrap()[9], 1);
            device.alloc::<u8>(64, Kind::Pinned).unwrap();
            device.trim().unwrap();
        });
        assert!(heard.load(SeqCst) > 3);
    }
}

#[test]
fn a_poll_that_finds_a_failure_does_not_wait_for_the_stream() {
    let (device, panel) = card::open();
    let (stream, src) = (device.stream().unwrap(), device.upload(&[1u8]).unwrap());
    let mut dst = device.upload(&[0u8]).unwrap();
    panel.fail_next_copy.store(true, SeqCst);
    stream.copy(&mut dst, &src).unwrap();
    let _later_work = stall(&stream);
    crate::eventually(|| dst.is_ready(Access::Read).is_err());
}
