//! Laying the figures out, and moving among them.

use std::ops::ControlFlow;

use millrace_control::internal::logging::printable;
use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, Wrap};

use super::figures::{Figures, List};

/// Columns are dropped from the right to leave a name this much.
const MIN_NAME_WIDTH: u16 = 16;
const LISTS: usize = 3;

#[derive(Default)]
enum Target {
    #[default]
    Awaited,
    Seen(Figures),
    Lost(String),
}

/// Which part of a list is on the screen.
#[derive(Clone, Copy, Default)]
struct Window {
    first: usize,
    rows: usize,
}

pub(super) struct Screen {
    target: Target,
    windows: [Window; LISTS],
    focus: usize,
    by_load: bool,
}

impl Default for Screen {
    fn default() -> Self {
        Self { target: Target::default(), windows: Default::default(), focus: 1, by_load: true }
    }
}

impl Screen {
    pub(super) fn update(&mut self, figures: Figures) {
        self.target = Target::Seen(figures);
    }

    pub(super) fn lose(&mut self, cause: &str) {
        self.target = Target::Lost(printable(cause));
    }

    /// Breaks if the key means quit.
    pub(super) fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        // Drawing brings a window back within its list.
        let Window { first, rows } = &mut self.windows[self.focus];
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char('s') => self.by_load = !self.by_load,
            KeyCode::Tab => self.focus = (self.focus + 1) % LISTS,
            KeyCode::BackTab => self.focus = (self.focus + LISTS - 1) % LISTS,
            KeyCode::Up | KeyCode::Char('k') => *first = first.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *first = first.saturating_add(1),
            KeyCode::PageUp => *first = first.saturating_sub(*rows),
            KeyCode::PageDown => *first = first.saturating_add(*rows),
            KeyCode::Home => *first = 0,
            KeyCode::End => *first = usize::MAX,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let order = if self.by_load { "name" } else { "load" };
        let keys = format!("q quit   Tab next table   ↑ ↓ PgUp PgDn scroll   s sort by {order}");
        frame.render_widget(keys.dim(), footer);

        let figures = match &self.target {
            Target::Seen(figures) => figures,
            Target::Awaited => return frame.render_widget("Waiting for the target", body),
            Target::Lost(cause) => {
                let title = "The target has gone away. Waiting for it to return.".red().bold();
                let text = vec![title.into(), Line::default(), cause.as_str().into()];
                return frame.render_widget(Paragraph::new(text).wrap(Wrap { trim: true }), body);
            }
        };
        let mut head = vec![Line::from(figures.summary.as_str()).bold()];
        let alerts = figures.alerts.iter().map(|alert| clip(&printable(alert), body.width, 1.0));
        head.extend(alerts.map(|alert| Line::from(alert).red()));
        let [top, mut rest] =
            Layout::vertical([Constraint::Length(head.len() as u16), Constraint::Fill(1)])
                .areas(body);
        frame.render_widget(Paragraph::new(head), top);

        // Each list has a blank line and a heading above its rows.
        let room = usize::from(rest.height).saturating_sub(2 * LISTS);
        let heights = share(room, figures.lists.each_ref().map(|list| list.rows.len().max(1)));
        for (index, (list, rows)) in figures.lists.iter().zip(heights).enumerate() {
            let [_, area, below] = Layout::vertical([
                Constraint::Length(1),
                Constraint::Length(1 + rows as u16),
                Constraint::Fill(1),
            ])
            .areas(rest);
            rest = below;
            let window = &mut self.windows[index];
            *window =
                Window { first: window.first.min(list.rows.len().saturating_sub(rows)), rows };
            let table = table(list, *window, area, self.by_load, index == self.focus);
            frame.render_widget(table, area);
        }
    }
}

/// Deals out rows one at a time, so that no list crowds out another.
fn share(mut room: usize, wanted: [usize; LISTS]) -> [usize; LISTS] {
    let mut given = [0; LISTS];
    while room > 0 && given != wanted {
        for (given, wanted) in given.iter_mut().zip(wanted) {
            if room > 0 && *given < wanted {
                (*given, room) = (*given + 1, room - 1);
            }
        }
    }
    given
}

fn table(list: &List, window: Window, area: Rect, by_load: bool, focused: bool) -> Table<'_> {
    let (mut name_width, mut widths) = (area.width, vec![Constraint::Fill(1)]);
    for &(_, width) in list.columns {
        if name_width <= MIN_NAME_WIDTH + width {
            break;
        }
        name_width -= width + 1;
        widths.push(Constraint::Length(width));
    }
    let row = |name: String, cells: Vec<&str>| {
        let cells = cells.into_iter().map(|cell| Line::from(cell.to_owned()).right_aligned());
        Row::new([Line::from(name)].into_iter().chain(cells).take(widths.len()))
    };

    let mut sorted = Vec::from_iter(&list.rows);
    if by_load {
        sorted.sort_by(|one, other| other.load.total_cmp(&one.load));
    }
    let mut rows = Vec::from_iter(sorted.iter().skip(window.first).take(window.rows).map(|item| {
        let cells = item.cells.iter().map(String::as_str).collect();
        let style = if item.troubled { Style::new().red() } else { Style::new() };
        row(clip(&printable(&item.name), name_width, 0.3), cells).style(style)
    }));
    let (title, all) = (list.title, list.rows.len());
    let title = match rows.len() {
        shown if shown == all || shown == 0 => format!("{title} ({all})"),
        shown => format!("{title} {}-{} of {all}", window.first + 1, window.first + shown),
    };
    if all == 0 {
        rows.push(row("none".into(), Vec::new()).dim());
    }
    let style = if focused { Style::new().black().on_cyan() } else { Style::new().reversed() };
    let header = row(title, list.columns.iter().map(|(name, _)| *name).collect()).style(style);
    Table::new(rows, widths).header(header)
}

/// Fits `text` in `width` cells, of which the share `front` goes to its beginning. Names such as
/// NQNs differ mostly at the end.
fn clip(text: &str, width: u16, front: f64) -> String {
    let cells = |text: &str| Span::raw(text).width();
    if cells(text) <= width.into() {
        return text.into();
    }
    let room = usize::from(width.saturating_sub(1));
    let fitting = |characters: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        let fits = |character: &char| {
            let left = room.checked_sub(cells(character.encode_utf8(&mut [0; 4])));
            left.map(|left| room = left).is_some()
        };
        characters.take_while(fits).collect()
    };
    let front = (room as f64 * front) as usize;
    let (start, end) =
        (fitting(&mut text.chars(), front), fitting(&mut text.chars().rev(), room - front));
    start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}
