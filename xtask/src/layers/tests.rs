use super::violations;

fn check(files: &[(&str, &str)]) -> Vec<String> {
    violations(&files.iter().map(|&(name, text)| (name.into(), text.into())).collect()).unwrap()
}

#[track_caller]
fn assert_refused(file: &str, text: &str, words: &str) {
    let found = check(&[(file, text)]);
    assert!(found.len() == 1 && found[0].contains(words), "{text}: {found:?}");
}

#[test]
fn an_upward_path_is_found_however_it_is_written() {
    for text in [
        "use crate::api::Device;",
        "use crate::{driver::Raw, {order, api::{Device as D}}};",
        "use {std::fmt, crate::api::*};",
        "pub(crate) use crate::api as above;",
        "fn f() { crate::api::open(); }",
        "fn f(_: Vec<Option<&crate::api::Device>>) {}",
        "fn f() { crate::driver::get::<crate::api::Device>(); }",
        "impl crate::api::Device {}",
        "const N: usize = <crate::api::Device as Size>::N;",
        "use super::super::super::api::Device;",
        "use super::{super::{super::api}};",
        "fn f() { self::super::super::super::api::open(); }",
        "#[cfg(test)] mod tests { use super::super::super::super::api; }",
        "fn f() { assert!(matches!(x, crate::api::Route::Direct)); }",
        "fn f() { vec![crate::api::new::<u8>()]; }",
        "macro_rules! m { () => { use $crate::{order, api::Device}; } }",
        "macro_rules! m { ($name:ident) => { $crate::api::$name } }",
        "#[derive(crate::api::Derive)] struct S;",
    ] {
        assert_refused("pool/heap/grow.rs", text, "`pool` uses `api`, which is in a higher layer");
    }
}

#[test]
fn a_folders_own_file_is_one_level_up_and_an_error_names_its_line() {
    for file in ["pool/mod.rs", "pool.rs"] {
        assert_refused(file, "\n\nuse super::{\nstorage};", &format!("{file}:4: `pool` uses"));
    }
    assert_refused("lib.rs", "mod sys { use super::driver; }", "`sys` uses `driver`");
}

#[test]
fn what_points_down_or_stays_inside_is_allowed() {
    let text = r#"
        //! See [`crate::api::Device`] and [`crate::Device`].
        use crate::{driver::Raw, order, pool::Block, shape, sys::*};
        use super::super::api::Inside;
        use super::*;
        /// Like [`crate::Mem`].
        pub(in crate::pool) fn f(api: u8) { println!("crate::api {}", other::api::NAME); }
        macro_rules! m { () => { pub(crate) fn g(&self) { self.f(); $crate::sys::h() } } }
        mod tests { use super::*; }"#;
    let root = "mod api; mod pool; pub use api::Device; pub use crate::interop::*;";
    assert_eq!(check(&[("pool/heap/grow.rs", text), ("lib.rs", root)]), [""; 0]);
}

#[test]
fn the_roots_re_exports_are_refused_in_every_layer() {
    for file in ["sys/mod.rs", "interop/mod.rs"] {
        assert_refused(file, "use crate::Device;", "`crate::Device` is no module");
        assert_refused(file, "fn f() -> super::Result<()> {}", "`crate::Result` is no module");
        for text in ["use crate::*;", "use super::*;", "use crate::{self as root};"] {
            assert_refused(file, text, "the whole crate");
        }
    }
    assert_refused("lib.rs", "extern crate self as memhal;", "the whole crate");
}

#[test]
fn the_bottom_modules_do_not_use_each_other() {
    assert_refused("sys.rs", "use crate::shape;", "beside it");
    assert_refused("shape.rs", "use crate::sys;", "beside it");
}

#[test]
fn the_top_modules_use_each_other_only_without_a_cycle() {
    let chain = [("image.rs", "use crate::{api, host};"), ("host.rs", "use crate::interop;")];
    assert_eq!(check(&chain), [""; 0]);
    let others = [("interop.rs", "use crate::image;"), ("guide.rs", "use crate::image;")];
    let found = check(&[chain, others].concat());
    assert!(found.len() == 3 && found.iter().all(|it| it.contains("cycle")), "{found:?}");
}

#[test]
fn a_module_cannot_stand_outside_the_table() {
    assert_refused("lib.rs", "mod api; #[cfg(test)] mod util;", "`util` has no layer");
    assert_refused("sys.rs", r#"#[path = "api/device.rs"] mod device;"#, "#[path]");
}
