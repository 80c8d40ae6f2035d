//! Each flaw fails the cases that are there for it, which the same backend passes without it.

use std::time::Duration;

use hal::Capabilities;
use hal_conformance::{Outcome, Suite};

use crate::flawed::{Flaw, failing, subject};

fn outcome(suite: Suite, case: &str) -> Outcome {
    let mut report = suite.filter(case).run(|_| {});
    assert_eq!(report.cases.len(), 1, "{case} names one case");
    report.cases.remove(0).outcome
}

#[track_caller]
fn assert_fails(suite: Suite, case: &str, symptom: &str) {
    let outcome = outcome(suite, case);
    let is_caught = matches!(&outcome, Outcome::Failed(reason) if reason.contains(symptom));
    assert!(is_caught, "{case} should fail with {symptom:?}: {outcome:?}");
}

#[track_caller]
fn assert_catches(flaw: Flaw, symptom: &str, cases: &[&str]) {
    for case in cases {
        assert_eq!(outcome(Suite::new([subject(Flaw::None)]), case), Outcome::Passed, "{case}");
        assert_fails(Suite::new([subject(flaw)]), case, symptom);
    }
}

#[test]
fn a_dropped_wait() {
    let cases = [
        "raw/a_host_function_holds_later_work",
        "order/a_read_waits_for_a_write",
        "order/a_write_waits_for_a_write",
        "order/a_write_waits_for_every_read",
        "order/kernels_wait_and_are_waited_for",
        "events/a_stream_waits_for_an_event_without_blocking",
    ];
    assert_catches(Flaw::DropsWaits, "had to wait for the stalled stream", &cases);
}

#[test]
fn a_wait_that_blocks_its_caller() {
    let suite = Suite::new([subject(Flaw::BlocksInWaits)]).timeout(Duration::from_secs(8));
    assert_fails(suite, "events/a_stream_waits_for_an_event_without_blocking", "stalled stream");
}

#[test]
fn an_event_that_completes_early() {
    assert_catches(Flaw::EarlyEvents, "had to wait", &["raw/a_host_function_holds_later_work"]);
}

#[test]
fn a_reused_event_that_stays_complete() {
    let cases = ["raw/an_event_recorded_again_follows_the_later_work"];
    assert_catches(Flaw::StaleReusedEvents, "had to wait", &cases);
}

#[test]
fn a_short_copy() {
    let cases = ["raw/every_accepted_copy", "copy/flat_copies_join_every_pair_of_kinds"];
    assert_catches(Flaw::ShortCopies, "differ", &cases);
}

#[test]
fn a_write_into_the_guard_bytes() {
    let cases = ["raw/fills_write_just_their_range", "fill/elements_of_any_size_fill_every_kind"];
    assert_catches(Flaw::LongFills, "differ", &cases);
}

#[test]
fn a_fill_of_host_memory_that_overtakes_its_stream() {
    let cases = [
        "fill/a_queued_fill_keeps_its_place_behind_a_stall",
        "zeroing/zeroing_a_reused_block_waits_for_its_last_owner",
    ];
    assert_catches(Flaw::EagerHostFills, "differ", &cases);
}

#[test]
fn an_event_that_hides_failed_work() {
    const CASE: &str = "failure/failed_work_is_never_reported_as_success";
    // The seed chooses which call is the first to ask.
    for seed in 0..16 {
        let suite = |flaw| Suite::new([failing(flaw)]).seed(seed);
        assert_eq!(outcome(suite(Flaw::None), CASE), Outcome::Passed, "seed {seed}");
        assert_fails(suite(Flaw::SilentEvents), CASE, "reported success");
    }
}

#[test]
fn a_leak() {
    #[cfg(target_os = "linux")]
    assert_catches(Flaw::LeaksPinned, "never came back", &["memory/pinned_memory_does_not_leak"]);
    assert_catches(Flaw::LeaksALittle, "never came back", &["memory/raw_buffers_do_not_leak"]);
    assert_catches(Flaw::Leaks, "never came back", &["memory/raw_buffers_do_not_leak"]);
    // The pool takes more than each round asks for, so the card fills up first.
    assert_catches(Flaw::Leaks, "the card is full", &["memory/device_memory_does_not_leak"]);
}

#[test]
fn memory_that_is_not_zeroed_as_flagged() {
    let cases = ["raw/buffers_flagged_as_zeroed_hold_zeros", "zeroing/a_first_read_sees_zeros"];
    assert_catches(Flaw::DirtyZeros, "not 0x00", &cases);
}

#[test]
fn a_false_capability() {
    for (capability, case) in [
        (Capabilities::MAPPED, "basics/the_first_program_runs"),
        (Capabilities::MANAGED, "managed/advice_and_prefetches_keep_the_bytes"),
        (Capabilities::ATTACH_HOST, "attach/attaching_and_detaching_move_nothing"),
        (Capabilities::FOREIGN_MEMORY, "foreign/adopted_memory_is_used_in_place"),
        (Capabilities::FOREIGN_STREAMS, "foreign/an_adopted_stream_is_ordered"),
        (Capabilities::VIRTUAL_MEMORY, "raw/reserved_ranges_commit_and_decommit_in_parts"),
    ] {
        let (name, _) = capability.iter_names().next().unwrap();
        let undeclared = Outcome::Skipped(format!("the device does not declare {name}"));
        assert_eq!(outcome(Suite::new([subject(Flaw::None)]), case), undeclared);
        assert_fails(Suite::new([subject(Flaw::Claims(capability))]), case, "Unsupported");
    }
    for (capability, case, symptom) in [
        (Capabilities::WRITE_COMBINING, "copy/flat_copies_join", "Unsupported"),
        (Capabilities::PIN_BY_ATTACHING, "raw/the_declared_facts_agree", "without ATTACH_HOST"),
        (Capabilities::TIMED_EVENTS, "events/timed_events_span", "must be timed"),
    ] {
        assert_fails(Suite::new([subject(Flaw::Claims(capability))]), case, symptom);
    }
}
