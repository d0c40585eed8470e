//! Shows results as Markdown.

use std::fs;

use crate::{
    figures::{self, Figure, GROWN_NODES, MAX_GROWTH, TARGET_NODES},
    results::{Measured, Point},
    subject::Subject,
};

pub fn all(measured: &Measured) -> String {
    let sizes = measured.sizes().map(|nodes| of_size(measured, nodes));
    let tables = sizes.chain([growth(measured), sweep(&measured.sweep)]);
    let tables: Vec<_> = tables.flatten().collect();
    format!("{}\n\n{}", hardware(), tables.join("\n"))
}

fn of_size(measured: &Measured, nodes: usize) -> Option<String> {
    let row = |&figure: &Figure| {
        let of = |subject| measured.median(nodes, subject, figure);
        let baseline = |subject| of(subject).map(|it| figure.show(it)).unwrap_or_default();
        let value = of(Subject::Current)?;
        let mut shown = figure.show(value);
        let mut judged = Some(value);
        if let Some(subject) = figure.target.and_then(|it| it.baseline) {
            judged = of(subject).map(|baseline| 100.0 * value / baseline);
            shown.extend(judged.map(|percent| format!(", {percent:.0}%")));
        }
        let is_missed = (figure.target.zip(judged)).is_some_and(|(target, it)| !target.is_met(it));
        Some(vec![
            figure.title.into(),
            figure.show_target(),
            mark(shown, is_missed && nodes <= TARGET_NODES),
            baseline(Subject::Old),
            baseline(Subject::Bare),
        ])
    };
    let head = [&format!("{nodes} nodes"), "Target", "Result", "Old", "Bare"];
    markdown(&head, figures::ALL.iter().filter_map(row))
}

fn growth(measured: &Measured) -> Option<String> {
    let row = |&figure: &Figure| {
        let factor = |subject| {
            let at = |nodes| measured.median(nodes, subject, figure);
            Some(at(GROWN_NODES)? / at(TARGET_NODES)?)
        };
        let (current, show) = (factor(Subject::Current)?, |it| format!("{it:.1} times"));
        Some(vec![
            figure.title.into(),
            format!("≤ {}", show(MAX_GROWTH)),
            mark(show(current), current > MAX_GROWTH),
            factor(Subject::Old).map(show).unwrap_or_default(),
        ])
    };
    let heading = format!("From {TARGET_NODES} to {GROWN_NODES} nodes");
    let head = [&heading, "Target", "Result", "Old"];
    markdown(&head, figures::GROWTH.iter().filter_map(row))
}

fn sweep(points: &[Point]) -> Option<String> {
    let head = [
        "`--max-qps`",
        "`--parallelism`",
        "Writes/s",
        "Report to label: median",
        "p99",
    ];
    let row = |point: &Point| {
        vec![
            point.max_qps.to_string(),
            point.parallelism.to_string(),
            format!("{:.0}", point.writes_a_second),
            format!("{:.0} ms", point.median_ms),
            format!("{:.0} ms", point.p99_ms),
        ]
    };
    markdown(&head, points.iter().map(row))
}

fn mark(result: String, is_missed: bool) -> String {
    if is_missed {
        format!("**{result}, missed**")
    } else {
        result
    }
}

/// `None` if there are no rows.
fn markdown(head: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let line = |cells: String| format!("| {cells} |\n");
    let body: String = rows.map(|row| line(row.join(" | "))).collect();
    let rule = "---|".repeat(head.len());
    (!body.is_empty()).then(|| format!("{}|{rule}\n{body}", line(head.join(" | "))))
}

fn hardware() -> String {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).ok()?;
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let cpu = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
    let kib = field("/proc/meminfo", "MemTotal");
    let kib = kib.and_then(|kib| kib.trim_end_matches(" kB").parse::<f64>().ok());
    format!(
        "Measured on {} cores ({cpu}) with {:.0} GiB.",
        std::thread::available_parallelism().map_or(0, usize::from),
        kib.unwrap_or_default() / f64::from(1 << 20),
    )
}
