//! The result, as text or JSON.

use std::io::{self, Write};

use ice_pmd::Path;
use millrace_cli::internal::Format;
use millrace_pktfwd::internal::{Mode, Totals};
use serde::Serialize;

use crate::args::Args;
use crate::forward::Moved;
use crate::ports::{Opened, Ports};
use crate::rfc2544::Throughput;

const MODEL_NOTE: &str = "These figures are a software model's. The forwarding cores also did its \
    work, so they say nothing of a card's speed.";

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Report {
    forward_mode: Mode,
    /// The narrowest that any E810 port uses.
    path: String,
    path_reason: String,
    model: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
    seconds: f64,
    interrupted: bool,
    rx_packets: u64,
    tx_packets: u64,
    dropped: u64,
    missed: u64,
    mpps: f64,
    ports: Vec<PortReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rfc2544: Vec<Throughput>,
}

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(Default))]
struct PortReport {
    name: String,
    driver: String,
    link: String,
    rx_packets: u64,
    rx_bytes: u64,
    rx_missed: u64,
    rx_errors: u64,
    rx_no_buffer: u64,
    tx_packets: u64,
    tx_bytes: u64,
    tx_refused: u64,
    tx_errors: u64,
    /// Of a model: the frames of any model that it was sent, intact and in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<u64>,
}

impl PortReport {
    fn new(opened: &mut Opened) -> io::Result<Self> {
        let (driver, verified) =
            (opened.driver(), opened.model().map(|card| card.counts().verified));
        let port = opened.port();
        let stats = port.stats()?;
        Ok(Self {
            name: port.to_string(),
            driver,
            link: port.link().to_string(),
            rx_packets: stats.rx_packets,
            rx_bytes: stats.rx_bytes,
            rx_missed: stats.rx_missed,
            rx_errors: stats.rx_errors,
            rx_no_buffer: stats.rx_no_buffer,
            tx_packets: stats.tx_packets,
            tx_bytes: stats.tx_bytes,
            tx_refused: stats.tx_refused,
            tx_errors: stats.tx_errors,
            verified,
        })
    }
}

impl Report {
    pub(crate) fn new(
        args: &Args,
        ports: &mut Ports,
        moved: Moved,
        rfc2544: Vec<Throughput>,
        interrupted: bool,
    ) -> io::Result<Self> {
        let e810s = ports.all.iter().filter_map(Opened::e810);
        let choices = e810s.flat_map(|port| [port.rx_path(), port.tx_path()]);
        let (path, reason) = match choices.min_by_key(|choice| choice.path()) {
            Some(choice) => (choice.path(), choice.reason()),
            None => (Path::Scalar, "only E810 ports have vector code"),
        };
        let (path, path_reason) = (path.to_string(), reason.to_owned());
        let model = ports.models().next().is_some();
        let ports = ports.all.iter_mut().map(PortReport::new).collect::<io::Result<Vec<_>>>()?;

        let (Totals { received, sent, dropped }, seconds) =
            (moved.totals, moved.time.as_secs_f64());
        let packets = if args.forward_mode == Mode::Rxonly { received } else { sent };
        let mean = if packets == 0 { 0.0 } else { packets as f64 / seconds / 1e6 };
        Ok(Self {
            forward_mode: args.forward_mode,
            path,
            path_reason,
            model,
            note: model.then_some(MODEL_NOTE),
            seconds,
            interrupted,
            rx_packets: received,
            tx_packets: sent,
            dropped,
            missed: ports.iter().map(|port| port.rx_missed).sum(),
            mpps: rfc2544.first().map_or(mean, |throughput| throughput.mpps),
            ports,
            rfc2544,
        })
    }

    pub(crate) fn print(&self, format: Format) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        match format {
            Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(self)?),
            Format::Text => self.write_text(out),
        }
    }

    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        let width = self.ports.iter().map(|port| port.name.len()).fold("Port".len(), usize::max);
        let mut row = |name: &str, cells: [String; 4], link: &str| {
            let [received, sent, missed, errors] = cells;
            writeln!(
                out,
                "{name:<width$} {received:>13} {sent:>13} {missed:>13} {errors:>7}  {link}"
            )
        };
        row("Port", ["Received", "Sent", "Missed", "Errors"].map(Into::into), "Link")?;
        for port in &self.ports {
            let errors = port.rx_errors + port.tx_errors + port.tx_refused;
            let counts = [port.rx_packets, port.tx_packets, port.rx_missed, errors];
            row(&port.name, counts.map(|count| count.to_string()), &port.link)?;
        }
        writeln!(out, "\nPath: {}, because {}", self.path, self.path_reason)?;

        let whose = if self.model { " on the model" } else { "" };
        if self.rfc2544.is_empty() {
            let Self { mpps, seconds, rx_packets, tx_packets, dropped, .. } = self;
            writeln!(
                out,
                "Rate{whose}: {mpps:.3} Mpps over {seconds:.1} s; {rx_packets} received, \
                 {tx_packets} sent, {dropped} dropped"
            )?;
        }
        for throughput in &self.rfc2544 {
            let Throughput { frame_size, mpps, percent, trials, .. } = throughput;
            write!(out, "Zero loss{whose}, {frame_size} bytes: {mpps:.3} Mpps")?;
            if let Some(percent) = percent {
                write!(out, ", {percent:.2}% of the line rate")?;
            }
            let caveat = match (throughput.complete, throughput.is_limited_by_tester()) {
                (false, _) => "; the search was cut short",
                (true, true) => "; pktfwd could send no faster",
                (true, false) => "",
            };
            writeln!(out, " (trials: {}{caveat})", trials.len())?;
        }
        if let Some(note) = self.note {
            let verified: u64 = self.ports.iter().filter_map(|port| port.verified).sum();
            writeln!(out, "Verified by the model: {verified} frames\n{note}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_and_json_fields_are_as_listed() {
        let report = Report {
            note: Some(MODEL_NOTE),
            ports: vec![PortReport { verified: Some(0), ..Default::default() }],
            rfc2544: vec![Throughput { trials: vec![Default::default()], ..Default::default() }],
            ..Default::default()
        };
        let fields = listing::json_fields("pktfwd", &serde_json::to_value(report).unwrap());
        listing::check("pktfwd", [listing::command_line(Args::command()), fields].concat());
    }
}
