//! The results, each saved to disk as soon as it is known. Each binary has its own folder, so that
//! runs of single scenarios add up to one table, and results of different builds never mix.

use std::{
    collections::{BTreeMap, HashSet},
    fmt, fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::{figures::Figure, plot, probes::percentile, subject::Subject, tables};

pub struct Results {
    folder: PathBuf,
    measured: Measured,
    /// The figures that this run has measured. An earlier run's samples of those are dropped.
    of_this_run: HashSet<(usize, &'static str)>,
}

/// One sample for each round.
type Samples = BTreeMap<Subject, Vec<f64>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    /// By the number of nodes, then by title.
    figures: BTreeMap<usize, BTreeMap<String, Samples>>,
    pub sweep: Vec<Point>,
}

impl Measured {
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.figures.keys().copied()
    }

    pub fn median(&self, nodes: usize, subject: Subject, figure: Figure) -> Option<f64> {
        let samples = self.figures.get(&nodes)?.get(figure.title)?.get(&subject)?;
        Some(percentile(samples, 50))
    }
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
        let measured = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Measured::default(),
            json => serde_json::from_slice(&json?)
                .with_context(|| format!("{} is damaged; remove it", file.display()))?,
        };
        Ok(Self {
            folder,
            measured,
            of_this_run: HashSet::new(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn record(
        &mut self,
        nodes: usize,
        subject: Subject,
        figure: Figure,
        value: f64,
    ) -> Result<()> {
        let figures = self.measured.figures.entry(nodes).or_default();
        let samples = figures.entry(figure.title.into()).or_default();
        if self.of_this_run.insert((nodes, figure.title)) {
            samples.clear();
        }
        samples.entry(subject).or_default().push(value);
        self.save()
    }

    pub fn add_point(&mut self, point: Point) -> Result<()> {
        let setting = |point: &Point| (point.max_qps, point.parallelism);
        let sweep = &mut self.measured.sweep;
        sweep.retain(|other| setting(other) != setting(&point));
        sweep.push(point);
        sweep.sort_by_key(setting);
        fs::write(self.folder.join("performance.svg"), plot::draw(sweep))?;
        self.save()
    }

    fn save(&self) -> Result<()> {
        let temporary = self.folder.join("results.new");
        fs::write(&temporary, serde_json::to_vec_pretty(&self.measured)?)?;
        fs::rename(temporary, self.folder.join("results.json"))?;
        Ok(fs::write(self.folder.join("tables.md"), self.tables())?)
    }

    pub fn tables(&self) -> String {
        tables::all(&self.measured)
    }
}
