//! What the borrow checker must refuse.
//!
//! Stable rustdoc accepts any error from a `compile_fail` test. So each case is two steps, which
//! must compile in one order and fail in the other: a slip in either fails the first test. Nightly
//! rustdoc checks the error's code as well.

macro_rules! only_in_this_order {
    ($(
        $name:ident $parameters:tt $code:ident
        $(given { $($given:tt)* })? first { $($first:tt)* } then { $($then:tt)* }
    )*) => {$(
        #[doc = test!("no_run", $parameters, { $($($given)*)? $($first)* $($then)* })]
        #[doc = test!(
            concat!("compile_fail,", stringify!($code)),
            $parameters, { $($($given)*)? $($then)* $($first)* }
        )]
        mod $name {}
    )*};
}

macro_rules! test {
    ($attributes:expr, ($($name:ident: $type:ty),*), $body:tt) => {
        concat!(
            "```", $attributes, "\n",
            "use bdev_core::{DiskChannel, FanOut, Io};\n",
            "use dma_buffer::Buf;\n",
            "use packet_core::{Burst, Packet, TxQueue};\n",
            "use reactor_runtime::{Reactor, internal::File};\n",
            "fn look<T: ?Sized>(_: &T) {}\n",
            "fn case(", stringify!($(mut $name: $type),*), ")", stringify!($body), "\n",
            "```",
        )
    };
}

only_in_this_order! {
    a_buffer_is_gone_once_submitted(channel: DiskChannel, buf: Buf) E0382
    first { look(&buf); }
    then { let _read = channel.read(0, buf); }

    a_buffer_is_gone_once_in_a_request(io: Io, buf: Buf) E0382
    first { look(&buf); }
    then { io.push_buf(buf); }

    a_buffer_is_gone_once_given_to_a_file(file: File, buf: Buf) E0382
    first { look(&buf); }
    then { let _read = file.read_at(buf, 0); }

    a_slice_ends_with_its_buffer(buf: Buf) E0505
    given { let bytes = &buf[..]; }
    first { look(bytes); }
    then { drop(buf); }

    a_request_is_gone_once_submitted(channel: DiskChannel, io: Io) E0382
    first { look(&io); }
    then { channel.submit(io); }

    a_request_is_completed_once(io: Io, another: Io) E0382
    given { io.complete(Ok(())); }
    first { io = another; }
    then { io.complete(Ok(())); }

    data_is_not_kept_past_completion(io: Io) E0505
    given { let data = io.segments().next().unwrap(); }
    first { look(data); }
    then { io.complete(Ok(())); }

    data_is_not_kept_past_taking_the_buffers(io: Io) E0502
    given { let data = io.segments().next().unwrap(); }
    first { look(data); }
    then { drop(io.take_bufs()); }

    a_destination_is_lent_once(io: Io) E0499
    given { let place = io.segments_mut().next().unwrap(); }
    first { place.fill(0); }
    then { drop(io.segments_mut()); }

    a_destination_is_not_kept_while_children_have_it(io: Io) E0505
    given { let place = io.segments_mut().next().unwrap(); }
    first { place.fill(0); }
    then { let _children = io.fan_out(); }

    a_finished_parent_has_no_more_children(fan: FanOut) E0382
    first { let _child = fan.child(0..512, 0, 1); }
    then { fan.finish(); }

    a_frame_is_not_kept_past_sending(queue: Box<dyn TxQueue>, burst: Burst) E0502
    given { let frame = burst[0].data(); }
    first { look(frame); }
    then { queue.send(&mut burst); }

    a_segment_is_not_kept_past_leaving_its_chain(packet: Packet) E0502
    given { let segment = packet.segments().last().unwrap(); }
    first { look(segment); }
    then { packet.truncate(1); }

    a_descriptor_ends_with_its_reactor(reactor: Reactor) E0505
    given { let descriptor = reactor.descriptor().unwrap(); }
    first { look(&descriptor); }
    then { drop(reactor); }
}
