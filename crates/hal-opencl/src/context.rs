//! An open device: what its buffers, queues and events share.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use hal::{Error, Result};
use opencl3::context::context::{CL_CONTEXT_DEVICES, CL_CONTEXT_PLATFORM};
use opencl3::types::{cl_command_queue_properties, cl_context, cl_device_id};

use crate::discovery::{self, Adapter};
use crate::driver::{Driver, call, create, query};
use crate::handle::{ClContext, ClProgram, ClQueue, Handle};
use crate::program;

pub(crate) struct Context {
    program: OnceLock<Handle<ClProgram>>,
    /// For mapping, unmapping, and the first use of a buffer. It never waits for another queue.
    pub(crate) internal_queue: Handle<ClQueue>,
    pub(crate) handle: Handle<ClContext>,
    pub(crate) adapter: Adapter,
}

impl Context {
    pub(crate) fn create(adapter: Adapter) -> Result<Arc<Self>> {
        let Adapter { driver, platform, device, .. } = adapter;
        let properties = [CL_CONTEXT_PLATFORM, platform.expose_provenance().cast_signed(), 0];
        let (properties, no_data) = (properties.as_ptr(), ptr::null_mut());
        // SAFETY: the device is of that platform, the list ends with zero, and the new reference
        // is ours.
        let handle = unsafe {
            let raw = create!(driver, clCreateContext(properties, 1, &device, Some(log), no_data))?;
            Handle::new(driver, raw)
        };
        Self::new(adapter, handle)
    }

    /// Retains an application's context.
    ///
    /// # Safety
    ///
    /// `context` is null, or a live context of the loaded library.
    pub(crate) unsafe fn adopt(context: cl_context, device: cl_device_id) -> Result<Arc<Self>> {
        let raw = NonNull::new(context).ok_or_else(|| Error::invalid("it is null"))?;
        let listed = discovery::adapters()?.iter().find(|adapter| adapter.device == device);
        let driver = listed.map_or_else(discovery::driver, |adapter| Ok(adapter.driver))?;

        // SAFETY: the context is live.
        let devices: Vec<cl_device_id> =
            unsafe { query!(driver, clGetContextInfo(context, CL_CONTEXT_DEVICES)) }?;
        if !devices.contains(&device) {
            return Err(Error::invalid("the device is not one of those it was made for"));
        }
        let adapter = match listed {
            Some(adapter) => adapter.clone(),
            // SAFETY: the context, which is retained below, keeps its sub-device alive.
            None => unsafe { Adapter::new(driver, device, "opencl:sub-device".to_owned()) }?,
        };
        // SAFETY: the context is live, and retaining it makes a reference that is ours.
        let handle = unsafe {
            call!(adapter.driver, clRetainContext(context))?;
            Handle::new(adapter.driver, raw)
        };
        Self::new(adapter, handle)
    }

    fn new(adapter: Adapter, handle: Handle<ClContext>) -> Result<Arc<Self>> {
        let internal_queue = create_queue(&handle, &adapter, 0)?;
        Ok(Arc::new(Self { program: OnceLock::new(), internal_queue, handle, adapter }))
    }

    /// The copy and fill kernels, which the first call builds.
    pub(crate) fn program(&self) -> Result<&Handle<ClProgram>> {
        if let Some(program) = self.program.get() {
            return Ok(program);
        }
        // SAFETY: the adapter's device is one of the context's.
        let program = unsafe { program::build(&self.handle, self.adapter.device) }
            .map_err(|error| error.context("cannot build a copy kernel"))?;
        Ok(self.program.get_or_init(|| program))
    }

    pub(crate) fn create_queue(
        &self,
        properties: cl_command_queue_properties,
    ) -> Result<Handle<ClQueue>> {
        create_queue(&self.handle, &self.adapter, properties)
    }

    pub(crate) fn driver(&self) -> Driver {
        self.adapter.driver
    }

    pub(crate) fn raw(&self) -> cl_context {
        self.handle.raw()
    }
}

fn create_queue(
    context: &Handle<ClContext>,
    adapter: &Adapter,
    properties: cl_command_queue_properties,
) -> Result<Handle<ClQueue>> {
    let Adapter { driver, device, .. } = *adapter;
    // SAFETY: the device is one of the context's, and the new reference is ours.
    unsafe {
        let raw = create!(driver, clCreateCommandQueue(context.raw(), device, properties))?;
        Ok(Handle::new(driver, raw))
    }
}

/// Logs the message that a driver gives with an error code.
unsafe extern "C" fn log(text: *const c_char, _: *const c_void, _: usize, _: *mut c_void) {
    if !text.is_null() {
        // SAFETY: the driver passes a C string that lasts for the call.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        tracing::warn!("the OpenCL driver says: {text}");
    }
}
