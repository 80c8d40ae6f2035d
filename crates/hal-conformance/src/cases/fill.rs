//! Filling with an element of any size.

use memhal::Kind;

use crate::context::{Context, KIB, MIB};
use crate::model::{GUARD, Home, Mode, Modelled};
use crate::verdict::{Verdict, checking, for_each, same};

cases!(OneDevice:
    elements_of_any_size_fill_every_kind,
    elements_that_repeat_themselves_fill_exactly,
    megabytes_fill_with_an_odd_element,
    megabytes_fill_with_one_byte,
    a_queued_fill_keeps_its_place_behind_a_stall,
);

/// Fills `count` elements, at an aligned and at an odd offset, blocking and on a stream.
fn fill<const N: usize>(cx: &Context, mem: &mut Modelled, value: [u8; N], count: usize) -> Verdict
where
    [u8; N]: bytemuck::Pod,
{
    let stream = cx.device.stream()?;
    for (mode, start) in Mode::both(&stream).into_iter().flat_map(|it| [(it, GUARD), (it, 77)]) {
        checking(format!("{count} elements of {N} bytes at {start}, {mode}"), || {
            let range = start..start + count * N;
            mem.scramble(cx)?;
            mode.fill(mem.view_mut(range.clone())?.cast()?, value)?;
            mem.expected[range].copy_from_slice(&value.repeat(count));
            mem.verify()
        })?;
    }
    Ok(())
}

fn random<const N: usize>(cx: &Context) -> [u8; N] {
    let mut value = [0; N];
    cx.rng().fill(&mut value);
    value
}

fn elements_of_any_size_fill_every_kind(cx: &Context) -> Verdict {
    for_each(cx.homes(), |home| {
        let mem = &mut cx.modelled(home, 8 * KIB)?;
        fill(cx, mem, random::<1>(cx), 1001)?;
        fill(cx, mem, random::<2>(cx), 333)?;
        fill(cx, mem, random::<3>(cx), 1)?;
        fill(cx, mem, random::<3>(cx), 777)?;
        fill(cx, mem, random::<4>(cx), 1024)?;
        fill(cx, mem, random::<8>(cx), 129)?;
        fill(cx, mem, random::<12>(cx), 100)?;
        fill(cx, mem, random::<16>(cx), 65)?;
        fill(cx, mem, random::<96>(cx), 7)?;
        fill(cx, mem, random::<1024>(cx), 5)
    })
}

fn elements_that_repeat_themselves_fill_exactly(cx: &Context) -> Verdict {
    for_each(cx.kinds(), |kind| {
        let mem = &mut cx.modelled(Home::Of(kind), 4 * KIB)?;
        fill(cx, mem, [0; 24], 50)?;
        fill(cx, mem, [1, 2, 1, 2, 1, 2], 51)?;
        fill(cx, mem, [1, 2, 1, 2, 1], 52)
    })
}

fn megabytes_fill_with_an_odd_element(cx: &Context) -> Verdict {
    for_each([Kind::Device, Kind::Pinned], |kind| {
        let mem = &mut cx.modelled(Home::Of(kind), 5 * MIB)?;
        fill(cx, mem, random::<7>(cx), (5 * MIB - 2 * GUARD) / 7)
    })
}

fn megabytes_fill_with_one_byte(cx: &Context) -> Verdict {
    let mem = &mut cx.modelled(Home::Of(Kind::Device), 3 * MIB)?;
    fill(cx, mem, random::<1>(cx), 3 * MIB - 2 * GUARD)
}

/// A driver may fill host memory on the calling thread, ahead of all that the stream holds.
fn a_queued_fill_keeps_its_place_behind_a_stall(cx: &Context) -> Verdict {
    const LEN: usize = 16 * KIB;
    let stream = cx.device.stream()?;
    let homes = cx.homes().into_iter().filter(|&home| home != Home::Slice);
    for_each(homes, |home| {
        [[9; 4], [1, 2, 3, 4]].into_iter().try_for_each(|element: [u8; 4]| {
            let mut mem = cx.modelled(home, LEN)?;
            let mut other = cx.device.upload(&cx.random(LEN))?;
            let filled = element.repeat(LEN / 4);

            cx.stall(&stream)?.release_during(|| {
                stream.copy(&mut other, mem.view(0..LEN)?)?;
                Ok(stream.fill(mem.view_mut(0..LEN)?.cast()?, element)?)
            })?;
            checking("a read before the fill", || same(&other.to_vec()?, &mem.expected))?;

            cx.stall(&stream)?.release_during(|| {
                stream.copy(mem.view_mut(0..LEN)?, &other)?;
                Ok(stream.fill(mem.view_mut(0..LEN)?.cast()?, element)?)
            })?;
            mem.expected = filled;
            checking("a write before the fill", || mem.verify())
        })
    })
}
