//! Exporting CUDA's kinds of memory as CPU and as CUDA tensors.

use memhal::dlpack::{DataType, Tensor};
use memhal::{Device, ErrorKind, Kind, Mem, Result};
use sim_core::launch::{ACL, CUDA};

use crate::rig::{Scenario, Setup};

const CPU: i32 = 1;
const GPU: i32 = 2;

/// Two elements, some way into an allocation that `device` reaches.
fn part(device: &Device, kind: Kind) -> Result<Mem<u32>> {
    let mut mem = device.alloc(4, kind)?;
    if kind == Kind::Host {
        mem.attach(device)?;
    }
    mem.copy_from_slice(&[1, 2, 3, 4])?;
    mem.split_off(2)
}

/// The tensor's device type and its `data` field.
fn location(tensor: Tensor) -> Result<(i32, usize)> {
    let device_type = tensor.device()?.device_type;
    let raw = tensor.into_raw_legacy()?;
    // SAFETY: the legacy form starts with `data`, and the tensor is live and ours.
    let (data, _tensor) = unsafe { (raw.cast::<usize>().read(), Tensor::from_raw_legacy(raw)) };
    Ok((device_type, data))
}

#[test]
fn each_side_gets_its_own_address_of_memory_that_both_reach() {
    Scenario::new(|sim| {
        let (device, host) = (sim.open(0)?, Device::open("host")?);
        let stream = device.stream()?;
        for kind in [Kind::Pinned, Kind::Mapped, Kind::Managed, Kind::Host] {
            if !device.info().supports(kind) {
                continue;
            }
            let mem = part(&device, kind)?;
            let on_cpu = mem.host_ptr()?.addr().get();
            let tensor = mem.into_dlpack_on(&host, DataType::U32, &[2], None)?;
            assert_eq!(location(tensor)?, (CPU, on_cpu), "{kind}");

            let mem = part(&device, kind)?;
            let on_gpu = stream.launch(|launch| launch.read(&mem)?.ptr())?.address() as usize;
            let is_moved = on_gpu != mem.host_ptr()?.addr().get();
            assert_eq!(is_moved, kind == Kind::Host && sim.case == "orin", "{kind}");
            let tensor = mem.into_dlpack_on(&device, DataType::U32, &[2], Some(&stream))?;
            assert_eq!(location(tensor)?, (GPU, on_gpu), "{kind}");
        }
        Ok(())
    })
    .passes_on([Setup::best(&CUDA), Setup::new(&CUDA, "orin").case("orin")]);
}

#[test]
fn with_no_choice_each_kind_keeps_its_own_device_type() {
    Scenario::new(|sim| {
        let device = sim.open(0)?;
        let kinds = [Kind::Device, Kind::Pinned, Kind::Mapped, Kind::Managed, Kind::Host];
        for (kind, expected) in kinds.into_iter().zip([GPU, 3, 3, 13, CPU]) {
            let tensor = part(&device, kind)?.into_dlpack(DataType::U32, &[2], None)?;
            assert_eq!(tensor.device()?.device_type, expected, "{kind}");
        }
        Ok(())
    })
    .passes_on([Setup::best(&CUDA)]);
}

#[test]
fn memory_that_the_chosen_device_cannot_reach_is_given_back() {
    Scenario::new(|sim| {
        let (first, second, host) = (sim.open(0)?, sim.open(1)?, Device::open("host")?);
        let npu = Device::open("ascend:0")?;
        for (mem, device, kind, advice) in [
            (part(&first, Kind::Device)?, &host, ErrorKind::InvalidArgument, "copy it"),
            (part(&first, Kind::Device)?, &second, ErrorKind::InvalidArgument, "copy it over"),
            (part(&first, Kind::Host)?, &second, ErrorKind::InvalidArgument, "attach"),
            (part(&npu, Kind::Device)?, &npu, ErrorKind::Unsupported, "not of ascend:0"),
        ] {
            let refused = mem.into_dlpack_on(device, DataType::U32, &[2], None).unwrap_err();
            assert_eq!(refused.error().kind(), kind, "{refused}");
            assert!(refused.to_string().contains(advice), "{refused}");
            assert_eq!(refused.into_inner().to_vec()?, [3, 4]);
        }
        Ok(())
    })
    .passes_on([Setup::best(&CUDA).beside(&Setup::best(&ACL))]);
}
