//! Frames go from a V4L2 camera through an OpenCL kernel to a V4L2 output, with no copy and no blocking hand-over.
//!
//! ```sh
//! cargo run --release --features opencl --example camera_pipeline -- /dev/video0 /dev/video1 1920x1080
//! ```
//!
//! It needs a GPU that imports dma-bufs, such as a Mali. Without a camera or an output, `modprobe vivid` makes both.
//! The kernel makes a negative of each frame, and the CPU checks every pixel.

#[cfg(target_os = "linux")]
mod kernel;
#[cfg(target_os = "linux")]
mod pipeline;
#[cfg(target_os = "linux")]
mod ring;
#[cfg(target_os = "linux")]
mod v4l2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return pipeline::run().await;
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("V4L2 needs Linux")
}
