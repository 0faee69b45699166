//! The target's side: listening, and handing each connection to a reactor.

mod capsule;
mod connection;
mod options;
mod transfers;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_lite::future::or;
use nvme_spec::discovery::TransportType;
use nvme_spec::rdma::{ConnectReject, ConnectRequest, RejectStatus};
use nvmf_target::internal::{Acceptor, Limits, Port, RefusalCause};
use nvmf_target::{Listener, Target};
use reactor_runtime::internal::Watched;
use reactor_runtime::time;
use zerocopy::{FromBytes, IntoBytes};

use self::connection::Plan;
pub use self::options::ListenOptions;
use crate::verbs::{Event, Id, Terms, Verbs};

/// The pause after a request that could not be taken up, and between attempts to listen again.
const BACKOFF: Duration = Duration::from_millis(100);

/// As [`listen`](crate::listen), on the devices of `verbs`.
pub fn listen_on<V: Verbs>(
    verbs: V,
    target: &Target,
    address: SocketAddr,
    options: &ListenOptions,
) -> io::Result<Listener> {
    let id = Watched::new(verbs.listen(address, options.backlog)?)?;
    let address = SocketAddr::new(address.ip(), id.get_ref().addresses().0.port());
    let options = ListenOptions { limits: options.limits.clamped(), ..options.clone() };
    let ListenOptions { advertised, limits, .. } = options;
    let port = Port { transport: TransportType::RDMA, address, advertised, limits };
    let door = Door { acceptor: Acceptor::new(target, port)?, verbs, options };
    let listener = door.acceptor.listener().clone();
    // The id goes before the acceptor does, so the port is free by the time that it says so.
    reactor_runtime::spawn(async move { or(door.acceptor.closed(), door.keep(id)).await }).detach();
    Ok(listener)
}

struct Door<V> {
    verbs: V,
    options: ListenOptions,
    acceptor: Acceptor,
}

impl<V: Verbs> Door<V> {
    /// Listens for good, also on a device that takes over the address from one that has gone.
    async fn keep(&self, mut id: Watched<V::Id>) {
        let listener = self.acceptor.listener().address();
        loop {
            self.answer_requests(id).await;
            tracing::warn!(%listener, "the RDMA device has gone; waiting for the address to return");
            id = loop {
                time::sleep(BACKOFF).await;
                if let Ok(id) =
                    self.verbs.listen(listener, self.options.backlog).and_then(Watched::new)
                {
                    break id;
                }
            };
            tracing::info!(%listener, "listening on RDMA again");
        }
    }

    async fn answer_requests(&self, id: Watched<V::Id>) {
        let mut failing = false;
        loop {
            match poll_fn(|cx| id.poll_read(cx, Id::next_event)).await {
                Ok(Event::Request(id, terms)) => {
                    failing = false;
                    self.answer(id, &terms);
                    reactor_runtime::yield_now().await;
                }
                Ok(Event::DeviceGone) => return,
                Ok(_) => {}
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        let listener = self.acceptor.listener().address();
                        tracing::warn!(%listener, %error, "cannot accept connections");
                    }
                    time::sleep(BACKOFF).await;
                }
            }
        }
    }

    fn answer(&self, id: V::Id, terms: &Terms) {
        let (local, peer) = id.addresses();
        let entries = match check(terms, &self.options.limits) {
            Ok(entries) => entries,
            Err(status) => {
                reject(&id, status);
                let cause = RefusalCause::InvalidParameters;
                return self.acceptor.note_refusal(peer, cause, status.to_string());
            }
        };
        let Some(admission) = self.acceptor.admit(local, peer) else {
            return reject(&id, RejectStatus::NO_RESOURCES);
        };
        let (capsule_len, sharing) = (self.options.capsule_len(), self.options.sharing());
        let plan = Plan { entries, reads: terms.reads_out, capsule_len, sharing };
        let verbs = self.verbs.clone();
        admission.reactor().clone().spawn(move || connection::serve(verbs, id, admission, plan));
    }
}

/// The entries of the queue that a host asks for.
///
/// It may also ask to make RDMA reads, as ESXi does, and NVMe has no use for them, so it is offered
/// none. An iWARP host may need one to open the connection, which the kernel's drivers then grant.
fn check(terms: &Terms, limits: &Limits) -> Result<u16, RejectStatus> {
    let (request, _padding) = ConnectRequest::read_from_prefix(&terms.private_data)
        .map_err(|_| RejectStatus::INVALID_LENGTH)?;
    let most = if request.qid == 0 { limits.admin_queue_depth } else { limits.queue_depth };
    let commands = request.hsqsize_z.get();
    if request.recfmt != 0 {
        Err(RejectStatus::INVALID_RECFMT)
    } else if request.qid.get() > limits.io_queues {
        Err(RejectStatus::INVALID_QID)
    } else if !(1..most).contains(&commands) {
        Err(RejectStatus::INVALID_HSQSIZE)
    } else if request.hrqsize.get() < commands {
        Err(RejectStatus::INVALID_HRQSIZE)
    } else if terms.reads_out == 0 {
        Err(RejectStatus::INVALID_IRD)
    } else {
        Ok(commands + 1)
    }
}

fn reject(id: &impl Id, sts: RejectStatus) {
    id.reject(ConnectReject { sts, ..ConnectReject::default() }.as_bytes());
}
