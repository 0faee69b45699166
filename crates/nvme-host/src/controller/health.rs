//! Reading the health log from any thread, by way of the reactor that has the admin queue.

use nvme_spec::log::{Health, LogId};
use nvme_spec::{Command, Nsid};
use zerocopy::FromBytes;

use super::Controller;
use crate::control::{Control, rejected};
use crate::error::{Error, ErrorKind, error};
use crate::shared::{Shared, State};

/// Inquiries are numbered, and one command answers all that were made before it was sent.
#[derive(Default)]
pub(crate) struct Inquiries {
    made: u64,
    answered: u64,
    answer: Option<Result<Health, Error>>,
}

/// The controller's SMART / Health Information log, read afresh. It fails without a connection,
/// and does not wait for one.
pub async fn health(controller: &Controller) -> Result<Health, Error> {
    let shared = controller.shared();
    let (number, epoch) = shared.update(|state| {
        state.health.made += 1;
        (state.health.made, state.epoch)
    });
    let outcome = |state: &State| {
        if state.health.answered >= number {
            return state.health.answer.clone();
        }
        let cause = "it is not connected, so its health log cannot be read";
        (!state.carries(epoch)).then(|| Err(error(ErrorKind::Disconnected, cause)))
    };
    shared.until_some(outcome).await.map_err(|cause| cause.about(&shared.route))
}

/// Answers inquiries for as long as the association lasts.
pub(super) async fn answer(shared: &Shared, admin: &Control<'_>) -> Result<(), Error> {
    const LEN: usize = size_of::<Health>();
    let open = |state: &State| Some(state.health.made).filter(|&made| made > state.health.answered);
    loop {
        let number = shared.until_some(open).await;
        let command = Command::get_log_page(LogId::HEALTH, Nsid::BROADCAST, 0, LEN as u32 / 4 - 1);
        let answer = match admin.execute(command, LEN).await {
            Ok(reply) => Ok(Health::read_from_bytes(&reply.data).expect("the buffer has its size")),
            Err(status) => Err(rejected("reading the health log", status)),
        };
        shared
            .update(|state| (state.health.answered, state.health.answer) = (number, Some(answer)));
    }
}
