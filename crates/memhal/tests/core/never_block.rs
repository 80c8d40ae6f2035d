//! Streams that refuse instead of waiting.

use futures_lite::future::block_on;
use memhal::{Access, Device, ErrorKind, Kind, Mem, Stream, StreamOptions};

use crate::{card, stall};

fn strict(device: &Device) -> Stream {
    device.stream_with(StreamOptions::new().never_block()).unwrap()
}

#[test]
fn the_host_refuses_an_ordinary_vector_as_a_card_does_until_it_is_attached() {
    let device = Device::open("host").unwrap();
    let (stream, mut dst) = (strict(&device), device.alloc(4, Kind::Device).unwrap());
    let mut src = Mem::try_from(vec![1u8; 4]).unwrap();
    assert_eq!(stream.copy(&mut dst, &src).unwrap_err().kind(), ErrorKind::WouldBlock);
    src.attach(&device).unwrap();
    stream.copy(&mut dst, &src).unwrap();
    assert_eq!(dst.to_vec().unwrap(), [1; 4]);
}

#[test]
fn another_backends_pending_work_is_refused_until_it_has_been_awaited() {
    let (device, host) = (card::open().0, Device::open("host").unwrap());
    let (producer, consumer) = (device.stream().unwrap(), strict(&host));
    let (mut src, mut dst) =
        (device.alloc::<u8>(4, Kind::Pinned).unwrap(), host.alloc(4, Kind::Device).unwrap());
    let gate = stall(&producer);
    producer.fill(&mut src, 7).unwrap();
    let answers = [consumer.copy(&mut dst, &src), consumer.wait(&producer.record().unwrap())];
    assert_eq!(answers.map(|answer| answer.unwrap_err().kind()), [ErrorKind::WouldBlock; 2]);
    drop(gate);
    block_on(src.ready(Access::Read)).unwrap();
    consumer.copy(&mut dst, &src).unwrap();
    assert_eq!(dst.to_vec().unwrap(), [7; 4]);
}

#[test]
fn an_upload_is_refused_while_staging_is_full() {
    let (device, _) = card::open();
    device.set_staging_limit(1 << 20).unwrap();
    let (stream, data) = (strict(&device), vec![1u8; 1 << 20]);
    let gate = stall(&stream);
    let first = stream.upload(&data).unwrap();
    assert_eq!(stream.upload(&[2u8]).unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(gate);
    block_on(first.ready(Access::Read)).unwrap();
    assert_eq!(stream.upload(&[2u8]).unwrap().to_vec().unwrap(), [2]);
}
