//! The results, each saved to disk as soon as it is known. Each binary has its own folder, so that
//! runs of single scenarios add up to one table, and results of different builds never mix.

use std::{
    collections::BTreeMap,
    fmt, fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::{
    figures::{self, Figure},
    plot,
};

pub struct Results {
    folder: PathBuf,
    stored: StoredResults,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredResults {
    /// By the number of nodes, then by title.
    figures: BTreeMap<usize, BTreeMap<String, f64>>,
    sweep: Vec<Point>,
}

/// The result for one setting of the sweep.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Point {
    pub max_qps: u32,
    pub parallelism: u32,
    pub writes_a_second: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
}

impl fmt::Display for Point {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "--max-qps {} --parallelism {}: {:.0} writes/s, median {:.0} ms, p99 {:.0} ms",
            self.max_qps, self.parallelism, self.writes_a_second, self.median_ms, self.p99_ms
        )
    }
}

impl Results {
    pub fn open(home: &Path, binary: &Path) -> Result<Self> {
        let bytes = fs::read(binary).with_context(|| format!("reading {}", binary.display()))?;
        let folder =
            home.join(data_encoding::HEXLOWER.encode(&digest(&SHA256, &bytes).as_ref()[..4]));
        fs::create_dir_all(&folder)?;
        let file = folder.join("results.json");
        let stored = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => StoredResults::default(),
            json => serde_json::from_slice(&json?)
                .with_context(|| format!("{} is damaged; remove it", file.display()))?,
        };
        Ok(Self { folder, stored })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn record(&mut self, nodes: usize, figure: Figure, value: f64) -> Result<()> {
        let column = self.stored.figures.entry(nodes).or_default();
        column.insert(figure.title.into(), value);
        self.save()
    }

    pub fn add_point(&mut self, point: Point) -> Result<()> {
        let setting = |point: &Point| (point.max_qps, point.parallelism);
        let sweep = &mut self.stored.sweep;
        sweep.retain(|other| setting(other) != setting(&point));
        sweep.push(point);
        sweep.sort_by_key(setting);
        fs::write(self.folder.join("performance.svg"), plot::draw(sweep))?;
        self.save()
    }

    fn save(&self) -> Result<()> {
        let temporary = self.folder.join("results.new");
        fs::write(&temporary, serde_json::to_vec_pretty(&self.stored)?)?;
        fs::rename(temporary, self.folder.join("results.json"))?;
        Ok(fs::write(self.folder.join("tables.md"), self.tables())?)
    }

    /// All results, as Markdown tables.
    pub fn tables(&self) -> String {
        let tables = [
            self.table("Measure", figures::RESULTS),
            self.table("CPU time for each node", figures::CPU),
            self.table("Input", figures::INPUTS),
            self.sweep_table(),
        ];
        let tables: Vec<_> = tables.into_iter().flatten().collect();
        format!("{}\n\n{}", hardware(), tables.join("\n"))
    }

    fn table(&self, heading: &str, rows: &[Figure]) -> Option<String> {
        let columns = &self.stored.figures;
        let has_targets = rows.iter().any(|figure| !figure.target().is_empty());
        let row = |figure: &Figure| {
            let values = || (columns.iter()).map(|(&nodes, all)| (nodes, all.get(figure.title)));
            let cells = values().map(|(nodes, value)| value.map(|&it| figure.show(nodes, it)));
            let mut row = vec![figure.title.to_owned()];
            row.extend(has_targets.then(|| figure.target()));
            row.extend(cells.map(Option::unwrap_or_default));
            values().any(|(_, value)| value.is_some()).then_some(row)
        };
        let mut head = vec![heading.to_owned()];
        head.extend(has_targets.then(|| "Target".into()));
        head.extend(columns.keys().map(|&nodes| match nodes {
            ..1000 => format!("{nodes} nodes"),
            _ => format!("{},{:03} nodes", nodes / 1000, nodes % 1000),
        }));
        markdown(&head, &rows.iter().filter_map(row).collect::<Vec<_>>())
    }

    fn sweep_table(&self) -> Option<String> {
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
        let rows: Vec<_> = self.stored.sweep.iter().map(row).collect();
        markdown(&head.map(String::from), &rows)
    }
}

fn markdown(head: &[String], rows: &[Vec<String>]) -> Option<String> {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let body: String = rows.iter().map(|row| line(row)).collect();
    let rule = "---|".repeat(head.len());
    (!rows.is_empty()).then(|| format!("{}|{rule}\n{body}", line(head)))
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
