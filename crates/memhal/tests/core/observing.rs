//! Counters and spans.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use memhal::{AllocOptions, Kind};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::{card, stall};

/// Calls a function with the text of each span and event.
pub(crate) struct Listener<F>(pub(crate) F);

impl<F: Fn(String) + Send + Sync + 'static> Subscriber for Listener<F> {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0(format!("{} {}", span.metadata().name(), span.values()));
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        self.0(format!("{event:?}"));
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Runs `body` with `listener` on this thread.
pub(crate) fn listening(listener: impl Fn(String) + Send + Sync + 'static, body: impl FnOnce()) {
    // With one subscriber alone, `tracing` asks only the thread that first reaches a call site.
    let _second = tracing::Dispatch::new(Listener(drop));
    tracing::subscriber::with_default(Listener(listener), body);
}

#[test]
fn bytes_are_counted_by_route_and_a_refused_copy_is_not() {
    let (device, _) = card::open();
    let stream = device.stream().unwrap();
    let mut mem = stream.upload(&[1u8; 100]).unwrap();
    let mut pinned = device.alloc::<u8>(100, Kind::Pinned).unwrap();
    stream.copy(pinned.view_mut(..30).unwrap(), mem.view(..30).unwrap()).unwrap();
    stream.copy(pinned.view_mut(..7).unwrap(), &[2; 7]).unwrap();
    mem.view(..5).unwrap().to_vec().unwrap();
    assert!(mem.copy_from(&[0; 3]).is_err());
    let stats = device.transfer_stats();
    assert_eq!((stats.direct_bytes, stats.blocking_bytes, stats.staged_bytes), (30, 7, 105));
    assert_eq!((stats.peer_bytes, stats.driver_fallbacks), (0, 0));
}

#[test]
fn waiting_for_earlier_work_counts_as_blocked() {
    let (device, _) = card::open();
    let (stream, mut mem) = (device.stream().unwrap(), device.upload(&[1u8]).unwrap());
    let gate = stall(&stream);
    stream.fill(&mut mem, 2).unwrap();
    assert_eq!(device.transfer_stats().blocked, Duration::ZERO);
    drop(gate);
    mem.to_vec().unwrap();
    assert!(device.transfer_stats().blocked > Duration::ZERO);
}

#[test]
fn each_transfer_is_a_span_with_its_bytes_route_and_label() {
    let (device, _) = card::open();
    let stream = device.stream().unwrap();
    let mut mem = device.alloc(3, AllocOptions::new(Kind::Device).label("tokens")).unwrap();
    let mut pinned = device.alloc::<u8>(3, Kind::Pinned).unwrap();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let texts = Arc::clone(&heard);
    listening(
        move |text| texts.lock().unwrap().push(text),
        || {
            stream.upload_into(&mut mem, &[1, 2, 3]).unwrap();
            pinned.copy_from(&mem).unwrap();
            pinned.copy_from(&[4, 5, 6]).unwrap();
        },
    );
    let heard = heard.lock().unwrap();
    let spans: Vec<_> = heard.iter().filter(|text| text.starts_with("transfer")).collect();
    let expected = ["staged, label: \"tokens\"", "direct, label: \"tokens\"", "direct"];
    assert_eq!(spans.len(), 3, "{spans:?}");
    for (span, rest) in spans.into_iter().zip(expected) {
        assert!(span.contains(&format!("device: card:0, bytes: 3, route: {rest}")), "{span}");
    }
}
