//! The build script of the simulated ACL and CUDA drivers.
//!
//! A profile hides functions by altering their names, so a library must not look its own functions
//! up by name. One that the address sanitizer has instrumented would.

fn main() {
    println!("cargo::rerun-if-changed=../bind_symbols.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    }
}
