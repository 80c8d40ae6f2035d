//! Awaiting events.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::{PATIENCE, card, stall};

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

fn bell() -> (Waker, mpsc::Receiver<()>) {
    let (ring, rung) = mpsc::channel();
    (Arc::new(Bell(ring)).into(), rung)
}

#[test]
fn only_the_latest_task_is_woken_and_only_when_the_event_is_reached() {
    let stream = card::open().0.stream().unwrap();
    let gate = stall(&stream);
    let mut future = pin!(stream.record().unwrap().into_future());
    let _later_work = stall(&stream);
    let [(first, first_rung), (second, rung)] = [bell(), bell()];
    for waker in [&first, &second] {
        assert!(future.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    }
    assert!(rung.recv_timeout(Duration::from_millis(20)).is_err());
    drop(gate);
    rung.recv_timeout(PATIENCE).unwrap();
    assert!(matches!(future.poll(&mut Context::from_waker(&second)), Poll::Ready(Ok(()))));
    assert!(first_rung.try_recv().is_err());
}

#[test]
fn failed_work_wakes_its_task_with_the_error() {
    let (device, panel) = card::open();
    let (stream, src) = (device.stream().unwrap(), device.upload(&[1u8]).unwrap());
    let mut dst = device.upload(&[0u8]).unwrap();
    let gate = stall(&stream);
    panel.fail_next_copy.store(true, SeqCst);
    stream.copy(&mut dst, &src).unwrap();
    let (mut future, (waker, rung)) = (pin!(stream.record().unwrap().into_future()), bell());
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    // The thread that wakes every task must not be the one to drain this stream.
    let later_work = stall(&stream);
    drop(gate);
    rung.recv_timeout(PATIENCE).unwrap();
    drop(later_work);
    assert!(matches!(future.poll(&mut Context::from_waker(&waker)), Poll::Ready(Err(_))));
}

#[test]
fn a_dropped_future_lets_go_of_its_task_and_a_panicking_waker_strands_no_other() {
    let stream = card::open().0.stream().unwrap();
    let gate = stall(&stream);
    let [cancelled, panicking, patient] = [bell(), bell(), bell()].map(|(waker, rung)| {
        let mut future = Box::pin(stream.record().unwrap().into_future());
        assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        (future, rung)
    });
    drop((cancelled.0, panicking.1));
    assert_eq!(cancelled.1.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    drop(gate);
    patient.1.recv_timeout(PATIENCE).unwrap();
}
