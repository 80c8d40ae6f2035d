//! Async transfers.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context as Task, Waker};

use futures_lite::future::block_on;
use memhal::{Access, ErrorKind, Kind, Piece};

use super::order::{LEN, each_scene};
use crate::context::{Context, MIB};
use crate::hold::stays_pending;
use crate::verdict::{Verdict, ensure, for_each, refused, same};

cases!(OneDevice:
    any_owner_of_a_slice_is_uploaded_and_comes_back,
    copies_join_every_pair_of_kinds_and_see_zeros,
    a_poll_never_waits_for_earlier_work,
    a_dropped_copy_is_ordered_like_queued_work,
    a_refused_copy_changes_nothing,
);

/// Returns true if the future has finished.
fn poll_once(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut Task::from_waker(Waker::noop())).is_ready()
}

fn any_owner_of_a_slice_is_uploaded_and_comes_back(cx: &Context) -> Verdict {
    for_each([0, 1, 5 * MIB + 3], |len| {
        let data = cx.random(len);
        let shared = Arc::<[u8]>::from(&data[..]);
        let from_vector = block_on(cx.device.upload_async(data.clone()))?;
        let from_arc = block_on(cx.device.upload_async(Arc::clone(&shared)))?;
        ensure!(Arc::strong_count(&shared) == 1, "the owner outlived its upload");
        same(&block_on(from_vector.to_vec_async())?, &data)?;
        same(&from_arc.to_vec()?, &data)
    })
}

fn copies_join_every_pair_of_kinds_and_see_zeros(cx: &Context) -> Verdict {
    for_each(cx.kinds(), |to| {
        for_each(cx.kinds(), |from| {
            let data = cx.random(LEN);
            let (mut dst, src) = (cx.device.alloc(LEN, to)?, cx.holding(from, &data)?);
            block_on(dst.copy_pieces_from_async(&src, &[Piece { dst: 1, src: 7, len: 99 }]))?;
            same(&dst.to_vec()?, &[&[0], &data[7..106], &[0; LEN - 100]].concat())?;
            block_on(dst.copy_from_async(&src))?;
            same(&dst.to_vec()?, &data)?;
            drop(src);
            let unused = cx.device.alloc(LEN, from)?;
            block_on(dst.copy_from_async(&unused))?;
            same(&[dst.to_vec()?, unused.to_vec()?].concat(), &[0; 2 * LEN])
        })
    })
}

fn a_poll_never_waits_for_earlier_work(cx: &Context) -> Verdict {
    each_scene(cx, |mut it| {
        let hold = cx.stall(&it.first)?;
        it.first.copy(&mut it.mem, &it.source)?;
        let mut download = pin!(it.mem.to_vec_async());
        let mut readable = pin!(it.mem.ready(Access::Read));
        let mut writable = pin!(it.source.ready(Access::Write));
        stays_pending(|| {
            Ok(poll_once(download.as_mut())
                | poll_once(readable.as_mut())
                | poll_once(writable.as_mut()))
        })?;
        block_on(it.source.ready(Access::Read))?;
        hold.release()?;
        block_on(readable).and(block_on(writable))?;
        ensure!(it.source.is_ready(Access::Write)?, "it was not ready after all");
        same(&block_on(download)?, &it.new)
    })
}

fn a_dropped_copy_is_ordered_like_queued_work(cx: &Context) -> Verdict {
    const SIZE: usize = 3 * MIB;
    let (stream, data) = (cx.device.stream()?, cx.random(SIZE));
    let (mut dst, mut src) = (cx.device.alloc(SIZE, Kind::Device)?, cx.holding(Kind::Host, &data)?);
    poll_once(pin!(dst.copy_from_async(&src)));
    src.fill(0)?;
    drop(src);
    stream.fill(dst.view_mut(..64)?, 9)?;
    same(&dst.to_vec()?, &[&[9; 64], &data[64..]].concat())
}

fn a_refused_copy_changes_nothing(cx: &Context) -> Verdict {
    let (mut dst, src) = (cx.device.upload(&[1u8; 8])?, cx.device.upload(&[2u8; 9])?);
    refused(block_on(dst.copy_from_async(&src)), ErrorKind::InvalidArgument, "lengths differ")?;
    let beyond = [Piece { dst: 4, src: 0, len: 5 }];
    refused(
        block_on(dst.copy_pieces_from_async(&src, &beyond)),
        ErrorKind::InvalidArgument,
        "out of bounds",
    )?;
    same(&dst.to_vec()?, &[1; 8])
}
