//! The keys of each command's JSON, which scripts rely on. One may be added, but none may go.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::json;

const DEVICE: &str = "alignment_bytes capabilities class driver id kinds max_allocation_bytes name \
                      numa_node total_memory_bytes";

/// `object` has exactly these keys, and only those in `nested` hold further objects.
#[track_caller]
fn assert_keys(object: &Value, plain: &str, nested: &str) {
    let keys = |are_nested: bool| -> BTreeSet<&str> {
        let is_nested = |value: &Value| value.is_object() || value[0].is_object();
        let fields = object.as_object().unwrap().iter();
        fields.filter(|(_, value)| is_nested(value) == are_nested).map(|it| &**it.0).collect()
    };
    assert_eq!(keys(false), plain.split_whitespace().collect());
    assert_eq!(keys(true), nested.split_whitespace().collect());
}

#[test]
fn info_keeps_its_keys() {
    let report = json(&["info", "--json"]);
    assert_keys(&report, "", "backends");
    let host = report["backends"].as_array().unwrap().iter().find(|it| it["name"] == "host");
    assert_keys(host.unwrap(), "available name reason", "devices");
    assert_keys(&host.unwrap()["devices"][0], DEVICE, "");
}

#[test]
fn conformance_keeps_its_keys() {
    let report = json(&["conformance", "--filter", "first_program", "--json"]);
    assert_keys(&report, "failed passed seed skipped", "cases devices");
    assert_keys(&report["cases"][0], "device name outcome reason seconds", "");
    assert_keys(&report["devices"][0], DEVICE, "");
}

#[test]
fn bench_keeps_its_keys() {
    let report = json(&["bench", "--filter", "host-copy", "--max-size", "4KiB", "--json"]);
    assert_keys(&report, "cores", "devices rows");
    let row = "baseline baseline_seconds bytes ceiling_seconds device name seconds shape \
               share_of_ceiling speedup p99_seconds baseline_p99_seconds core_seconds \
               baseline_core_seconds note";
    assert_keys(&report["rows"][0], row, "");
    assert_keys(&report["devices"][0], DEVICE, "");
}

#[test]
fn replay_keeps_its_keys() {
    let log = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/logs/memhal-0.1.csv");
    let keys = "allocations budget_bytes device driver_allocations driver_frees failed_allocations \
                fits frees live_bytes_at_end peak_live_bytes peak_reserved_bytes unknown_frees";
    assert_keys(&json(&["replay", log, "--json"]), keys, "");
}
