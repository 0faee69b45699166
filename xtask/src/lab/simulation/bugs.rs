//! Mistakes that the simulation must catch, each a small edit of the real code.

pub(super) struct Bug {
    pub(super) what: &'static str,
    /// Under `crates`. Those of one package are together, which saves rebuilding.
    pub(super) file: &'static str,
    pub(super) right: &'static str,
    pub(super) wrong: &'static str,
}

pub(super) const BUGS: &[Bug] = &[
    Bug {
        what: "a flush is answered, and never reaches the disk",
        file: "nvmf-target/src/queue/flush_erase.rs",
        right: "let mut io = attached.channel.io(Op::Flush, 0, 0);",
        wrong: "if is_flush { return Ok(self.disk_done(tag, Ok(()))); }
                let mut io = attached.channel.io(Op::Flush, 0, 0);",
    },
    Bug {
        what: "the completion of a request that a disk has failed is lost",
        file: "nvmf-target/src/queue/inbox.rs",
        right: "self.put(tag as Tag, Done::Disk(result));",
        wrong: "if !matches!(result, Err(IoError::Os(_))) { self.put(tag as Tag, Done::Disk(result)) }",
    },
    Bug {
        what: "a write loses its FUA bit",
        file: "nvmf-target/src/queue/nvm.rs",
        right: "io.set_fua(true);",
        wrong: "io.set_fua(false);",
    },
    Bug {
        what: "Compare and Write lets go of its lock between the halves",
        file: "nvmf-target/src/queue/fused.rs",
        right: "[Done::Disk(compared), Done::Disk(run(Op::Write, buf).await.0)]",
        wrong: "drop(lock);
                let mut io = channel.io(Op::Write, lba, 1);
                io.set_fua(write.fua());
                io.push_buf(buf);
                [Done::Disk(compared), Done::Disk(channel.run(io).await.0)]",
    },
    Bug {
        what: "a write is repeated without a fence",
        file: "nvme-host/src/multipath/doubts.rs",
        right: "&& (doubt.fence.stands_until(now).is_some() ||",
        wrong: "&& (doubt.fence.stands_until(now).is_some() && false ||",
    },
    Bug {
        what: "a failed command is answered twice",
        file: "nvmf-tcp/src/target/outbound.rs",
        right: "self.queue.retire(1);",
        wrong: "self.queue.retire(1);
                if !completion.status().is_success() {
                    self.sender.push(&CapsuleResp::new(framing, completion));
                }",
    },
    Bug {
        what: "a connection that ends leaks the buffers of its R2Ts",
        file: "nvmf-tcp/src/target/endpoint.rs",
        right: "(self.queue, self.sender)",
        wrong: "std::mem::forget(self.fetches); (self.queue, self.sender)",
    },
    Bug {
        what: "the host ignores a wrong data digest",
        file: "nvmf-tcp/src/host/inbound.rs",
        right: "if !intact {",
        wrong: "if !intact && false {",
    },
    Bug {
        what: "data for an R2T that arrives in pieces goes to the wrong offset",
        file: "nvmf-tcp/src/target/inbound.rs",
        right: "Some(&mut fetch.payload[fetch.received + offset..])",
        wrong: "Some(&mut fetch.payload[fetch.received + offset / 4 * 4..])",
    },
    Bug {
        what: "a buffer is freed before its RDMA write is done",
        file: "nvmf-rdma/src/target/transfers.rs",
        right: "self.lend(self.pair.sends.next(), payload);",
        wrong: "drop(payload);",
    },
];
