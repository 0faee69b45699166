//! `tgt top`: the terminal, its keys, and the target that it watches.

mod figures;
mod screen;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use millrace_control::internal::{Client, Status};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::sync::mpsc::{self, Sender};
use tokio::time::{sleep, timeout};

use self::figures::Figures;
use self::screen::Screen;
use crate::signals;
use crate::status::fetch;

const INTERVAL: Duration = Duration::from_secs(1);
/// Rates need two samples, so the second comes early.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
/// After this, old figures are no longer shown as if they were current.
const PATIENCE: Duration = Duration::from_secs(3);

enum News {
    Figures(Figures),
    Lost(String),
    Terminal(io::Result<Event>),
}

pub(crate) async fn run(socket: Option<&Path>) -> anyhow::Result<()> {
    for (stream, is_terminal) in
        [("output", io::stdout().is_terminal()), ("input", io::stdin().is_terminal())]
    {
        ensure!(is_terminal, "standard {stream} is not a terminal; in a script, use tgt status");
    }
    // A wrong path is an error on the command line, not a screen that waits for ever.
    let client = Client::connect(socket).await?;
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let shown = show(&mut terminal, client, socket).await;
    // Both of ratatui's own clean-ups would print, and so panic, on a terminal that has hung up.
    let _ = terminal.show_cursor();
    let _ = ratatui::try_restore();
    std::mem::forget(terminal);
    shown
}

async fn show(
    terminal: &mut DefaultTerminal,
    client: Client,
    socket: Option<&Path>,
) -> anyhow::Result<()> {
    let signalled = signals::stop_requested()?;
    let (sender, mut inbox) = mpsc::channel(16);
    let keys = sender.clone();
    thread::spawn(move || while keys.blocking_send(News::Terminal(event::read())).is_ok() {});

    let mut screen = Screen::default();
    let drawing = async {
        loop {
            terminal.draw(|frame| screen.draw(frame)).context("cannot write to the terminal")?;
            match inbox.recv().await {
                Some(News::Figures(figures)) => screen.update(figures),
                Some(News::Lost(cause)) => screen.lose(&cause),
                Some(News::Terminal(event)) => {
                    let event = event.context("cannot read from the terminal")?;
                    if event.as_key_press_event().is_some_and(|key| screen.press(key).is_break()) {
                        return Ok(());
                    }
                }
                None => return Ok(()),
            }
        }
    };
    tokio::select! {
        ended = drawing => ended,
        () = watch(client, socket, sender) => Ok(()),
        () = signalled => Ok(()),
    }
}

/// Samples the target for as long as anyone listens, and connects again whenever it is lost.
async fn watch(client: Client, socket: Option<&Path>, news: Sender<News>) {
    let (mut client, mut last) = (Some(client), None::<(Instant, Status)>);
    loop {
        let sample = async {
            let mut connected = match client.take() {
                Some(client) => client,
                None => Client::connect(socket).await?,
            };
            let status = fetch(&mut connected).await?;
            client = Some(connected);
            anyhow::Ok(status)
        };
        let sampled = timeout(PATIENCE, sample).await.context("it does not answer").flatten();
        let (before, now) = (last.take(), Instant::now());
        let pause = if before.is_none() && sampled.is_ok() { FIRST_INTERVAL } else { INTERVAL };
        let item = match sampled {
            Ok(status) => {
                let before = before.as_ref().map(|(then, status)| (now - *then, status));
                let figures = Figures::new(&status, before);
                last = Some((now, status));
                News::Figures(figures)
            }
            Err(error) => News::Lost(error.to_string()),
        };
        if news.send(item).await.is_err() {
            return;
        }
        sleep(pause).await;
    }
}
