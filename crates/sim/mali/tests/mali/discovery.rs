//! Finding a driver.

use std::os::unix::fs::symlink;

use hal::{Capabilities, DeviceClass, ErrorKind};

use crate::rig::{self, Rig};

/// Why there is no device. The host must work all the same.
fn reason() -> String {
    let error = hal_opencl::devices().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let host = memhal::Device::open("host").unwrap();
    assert_eq!(host.upload(&[7u8]).unwrap().to_vec().unwrap(), [7]);
    error.to_string()
}

#[test]
fn a_cpu_driver_is_software_and_mali_is_integrated() {
    let imports = Capabilities::ATTACH_HOST | Capabilities::ATTACH_DMA_BUF;
    Rig::pocl().run(|| {
        let info = &hal_opencl::devices().unwrap()[0];
        assert_eq!(info.class, DeviceClass::Software);
        assert!(!info.capabilities.intersects(imports));
        let missing = hal_opencl::open(99).err().unwrap();
        assert!(missing.to_string().contains("the last device is opencl:0"), "{missing}");
    });
    Rig::mali("2019").run(|| {
        let info = &hal_opencl::devices().unwrap()[0];
        assert_eq!(info.class, DeviceClass::Integrated);
        assert!(info.has(imports | Capabilities::SHARES_HOST_MEMORY));
    });
}

#[test]
fn a_library_that_was_named_is_never_replaced_by_another() {
    Rig::pocl().with("MEMHAL_OPENCL_LIBRARY", rig::scratch().join("absent.so")).run(|| {
        assert!(reason().contains("absent.so"), "{}", reason());
    });
}

#[test]
fn a_missing_symbol_is_named() {
    // The layer exports none of OpenCL's functions.
    Rig::pocl().with("MEMHAL_OPENCL_LIBRARY", rig::library()).run(|| {
        assert!(reason().contains("has no clGetPlatformIDs"), "{}", reason());
    });
}

#[test]
fn a_loader_without_drivers_says_so() {
    Rig::pocl().with("OCL_ICD_VENDORS", rig::scratch()).run(|| {
        assert!(reason().contains("install your device's ICD"), "{}", reason());
    });
}

#[test]
fn platforms_without_a_device_are_passed_over() {
    if !std::path::Path::new("/etc/OpenCL/vendors/rusticl.icd").exists() {
        return rig::skip("rusticl is not installed; `cargo xtask test --install` installs it");
    }
    // Unless it is enabled, rusticl is such a platform.
    let folder = rig::scratch();
    for (name, driver) in [("a.icd", "rusticl"), ("b.icd", "pocl"), ("c.icd", "mesa")] {
        _ = symlink(format!("/etc/OpenCL/vendors/{driver}.icd"), folder.join(name));
    }
    let rig = Rig::pocl().with("OCL_ICD_VENDORS", folder).with("RUSTICL_ENABLE", "");
    rig.with("OCL_ICD_PLATFORM_SORT", "none").run(|| {
        assert!(opencl3::platform::get_platforms().unwrap().len() > 1);
        let devices = hal_opencl::devices().unwrap();
        assert!(devices.iter().any(|device| device.driver.starts_with("Portable")));
        assert_eq!(devices[0].id, "opencl:0");
    });
}

#[test]
fn malis_own_library_is_found_behind_a_stub() {
    // Any library without OpenCL's functions is a stub.
    let folder = rig::scratch();
    let loader = format!("/usr/lib/{}-linux-gnu/libOpenCL.so.1", std::env::consts::ARCH);
    for stub in ["libOpenCL.so.1", "libOpenCL.so"] {
        _ = std::fs::remove_file(folder.join(stub));
        symlink(rig::library(), folder.join(stub)).unwrap();
    }
    _ = symlink(loader, folder.join("libmali.so.1"));
    Rig::pocl().with("LD_LIBRARY_PATH", folder).run(|| {
        assert!(opencl3::platform::get_platforms().is_err());
        assert_eq!(hal_opencl::devices().unwrap().len(), 1);
    });
}

#[test]
fn a_library_that_hands_out_its_functions_as_a_pixels_does_is_loaded() {
    const SOURCE: &str = "#include <dlfcn.h>
        static void *loader;
        void enableOpenCL(void) { loader = dlopen(\"libOpenCL.so.1\", RTLD_NOW); }
        void *loadOpenCLPointer(const char *name) { return loader ? dlsym(loader, name) : 0; }";
    let library = rig::scratch().join("libOpenCL-pixel.so");
    if !rig::is_child() {
        let source = library.with_extension("c");
        std::fs::write(&source, SOURCE).unwrap();
        let mut compiler = std::process::Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]);
        assert!(compiler.status().unwrap().success());
    }
    Rig::mali("1.0.0").with("MEMHAL_OPENCL_LIBRARY", &library).run(|| {
        let device = memhal::Device::open("opencl").unwrap();
        assert_eq!(hal_opencl::library().unwrap(), library);
        assert_eq!(device.upload(&[7u8]).unwrap().to_vec().unwrap(), [7]);
        device.alloc::<u8>(64, memhal::Kind::Host).unwrap().attach(&device).unwrap();
    });
}
