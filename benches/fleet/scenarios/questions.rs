//! The admin commands that read every node, and whether they delay a report's label.

use std::fs;

use anyhow::{Context, Result, ensure};
use nodemark::bench::full_history;
use tokio::time::Instant;

use crate::{
    figures::{self, Figure},
    harness::{self, Harness, ROLLOUT_LABEL},
    machines,
    probes::{self, Probes, SAMPLES, percentile},
    process::{self, Process},
};

const RUNS: usize = 5;

/// One command. Its figure is the time from its start to its exit, including its login.
struct Question<'a> {
    figure: Figure,
    arguments: &'a [&'a str],
    /// Text that a right answer has.
    expected: &'a [&'a str],
}

pub async fn plan(harness: &mut Harness<'_>) -> Result<()> {
    let file = harness.cluster.path("planned.json");
    fs::write(&file, harness::rollout_rule("planned"))?;
    let plan = Question {
        figure: figures::PLAN,
        arguments: &["plan", "-f", file.to_str().context("the path is not text")?],
        expected: &[ROLLOUT_LABEL, &harness.nodes.to_string()],
    };
    measure(harness, &[plan], figures::PLAN_P99).await
}

pub async fn fleet(harness: &mut Harness<'_>) -> Result<()> {
    let all = harness.nodes.to_string();
    let questions = [
        Question {
            figure: figures::QUERY,
            arguments: &["query", "pci.device", "--where", "vendor=15b3"],
            expected: &[&all],
        },
        Question {
            figure: figures::OUTLIERS,
            arguments: &["outliers"],
            expected: &[&all],
        },
        // This is of every node, which costs more than that of one.
        Question {
            figure: figures::HISTORY,
            arguments: &["history", ""],
            expected: &["feature.node.kubernetes.io/"],
        },
    ];
    let system = harness.idle_system(0).await?;
    if !system.master.has_written().await? {
        let mut audit = harness.cluster.audit()?;
        harness.roll_out().await?;
        harness.until_written(&mut audit).await?;
    }
    harness.system = Some(system);
    measure(harness, &questions, figures::QUESTIONS_P99).await?;

    let mut child = process::command(&std::env::current_exe()?);
    let mib = process::output(child.args(["--fill-history", &all])).await?;
    harness.record(figures::HISTORY_MEMORY, mib.trim().parse()?)
}

/// Prints by how many MiB a full history of `nodes` makes this process grow. The process must be new,
/// so that it has no freed memory to use again.
pub fn print_history_memory(nodes: usize) -> Result<()> {
    let names: Vec<_> = (0..nodes).map(machines::name).collect();
    let this = Process(std::process::id());
    let before = this.peak_mib()?;
    let _history = full_history(&names);
    println!("{}", this.peak_mib()? - before);
    Ok(())
}

/// Times each question, and then asks them back to back while probes give the figure `meanwhile`.
async fn measure(
    harness: &mut Harness<'_>,
    questions: &[Question<'_>],
    meanwhile: Figure,
) -> Result<()> {
    let system = harness.idle_system(0).await?;
    let mut audit = harness.cluster.audit()?;
    for question in questions {
        harness.progress.step(question.figure.title, RUNS);
        let mut seconds = Vec::new();
        for _ in 0..RUNS {
            seconds.push(ask(harness, question).await?);
            harness.progress.advance();
        }
        harness.record(question.figure, percentile(&seconds, 50))?;
    }
    ensure!(audit.counts()?.node_patches == 0, "a question wrote a Node");

    let mut probes = Probes::new(harness, &system.fleet).await?;
    let end = Instant::now() + probes::INTERVAL * SAMPLES.try_into()?;
    let asking = async {
        for question in questions.iter().cycle() {
            ask(harness, question).await?;
            if Instant::now() > end {
                break;
            }
        }
        Ok(())
    };
    probes.during(asking).await?;
    let p99 = percentile(&probes.samples, 99);
    drop(probes);
    harness.system = Some(system);
    harness.record(meanwhile, p99)
}

/// Returns how many seconds the answer took.
async fn ask(harness: &Harness<'_>, question: &Question<'_>) -> Result<f64> {
    let (mut admin, started) = (harness.setup.admin(&harness.cluster), Instant::now());
    let answer = process::output(admin.args(question.arguments)).await?;
    let seconds = started.elapsed().as_secs_f64();
    let without_separators = answer.replace(',', "");
    for text in question.expected {
        ensure!(
            without_separators.contains(text),
            "the answer lacks {text}: {answer}"
        );
    }
    Ok(seconds)
}
