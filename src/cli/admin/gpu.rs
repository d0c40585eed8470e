//! `nodemark admin gpu`.

use clap::builder::NonEmptyStringValueParser;

use super::{explain::titled, pause::whole_seconds, session::Session};
use crate::{
    api::v1,
    cli::output::{self, Format},
    master::GpuHealth,
    text,
};

#[derive(Debug, clap::Subcommand)]
pub enum AdminGpuCommand {
    /// List the GPUs, each with its node, model, health, last fault, cordon, owner and pods
    List {
        /// Only those of this node
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        node: Option<String>,
        /// Only those that are unhealthy
        #[arg(long)]
        unhealthy: bool,
    },
    /// Take one GPU out of scheduling; pods that have it keep it
    Cordon {
        #[command(flatten)]
        gpu: GpuArgs,
        /// The reason, which `gpu list` shows
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Put a cordoned GPU back into scheduling
    Uncordon(GpuArgs),
    /// Clear a node's recorded faults, and forget GPUs that were removed from it
    Clear {
        /// The node's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        node: String,
        /// A GPU's UUID, index or PCI address, a MIG device's UUID, or an RDMA port such as mlx5_0/1 [default: all GPUs]
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        #[expect(clippy::doc_markdown, reason = "this is help text")]
        device: Option<String>,
    },
    /// Close NVML on a node for a while, so that a GPU can be reset or its MIG mode changed
    Release {
        /// The node's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        node: String,
        /// For how long, up to 24h
        #[arg(long = "for", value_name = "DURATION", default_value = "10m", allow_hyphen_values = true, value_parser = whole_seconds)]
        seconds: u32,
        /// End a release now
        #[arg(long, conflicts_with = "seconds")]
        end: bool,
    },
}

#[derive(Debug, clap::Args)]
pub struct GpuArgs {
    /// The node's name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    node: String,
    /// The GPU's UUID or index, as `gpu list` shows it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    uuid: String,
}

pub async fn run(
    master: &mut Session,
    command: AdminGpuCommand,
    format: Format,
) -> anyhow::Result<()> {
    let gpu = match command {
        AdminGpuCommand::List { node, unhealthy } => {
            let request = v1::ListGpusRequest {
                node: node.unwrap_or_default(),
                unhealthy,
            };
            let list = master
                .read(request, async |client, request| {
                    client.list_gpus(request).await
                })
                .await?;
            let text = match list.gpus.as_slice() {
                [] if unhealthy => "No GPU is unhealthy.".into(),
                [] => "No worker has reported a GPU.".into(),
                gpus => render(gpus),
            };
            return super::show(format, &list, &text);
        }
        AdminGpuCommand::Clear { node, device } => {
            return clear(
                master,
                v1::ClearGpuRequest {
                    node,
                    device: device.unwrap_or_default(),
                },
                format,
            )
            .await;
        }
        AdminGpuCommand::Release { node, seconds, end } => {
            let seconds = if end { 0 } else { seconds };
            return release(master, v1::ReleaseGpusRequest { node, seconds }, format).await;
        }
        AdminGpuCommand::Cordon {
            gpu: GpuArgs { node, uuid },
            reason,
        } => {
            let reason = reason.unwrap_or_default();
            let request = v1::CordonGpuRequest { node, uuid, reason };
            master
                .call(request, async |client, request| {
                    client.cordon_gpu(request).await
                })
                .await?
        }
        AdminGpuCommand::Uncordon(GpuArgs { node, uuid }) => {
            let request = v1::UncordonGpuRequest { node, uuid };
            master
                .call(request, async |client, request| {
                    client.uncordon_gpu(request).await
                })
                .await?
        }
    };
    let verb = match gpu.cordon {
        Some(_) => "Cordoned",
        None => "Uncordoned",
    };
    let delay = if gpu.health == GpuHealth::Unknown.name() {
        " It takes effect when a worker that has this GPU connects."
    } else if gpu.labels_only && gpu.cordon.is_some() {
        " That has no effect for now: this node's worker only labels the GPUs, and another program hands them out."
    } else {
        ""
    };
    let done = format!("{verb} {} of {}.{delay}", gpu.uuid, gpu.node);
    super::show(format, &gpu, &text::escape(&done))
}

async fn clear(
    master: &mut Session,
    request: v1::ClearGpuRequest,
    format: Format,
) -> anyhow::Result<()> {
    let reply = master
        .call(request, async |client, request| {
            client.clear_gpu(request).await
        })
        .await?;
    let rows = (reply.cleared.iter().cloned()).map(|it| ["cleared".into(), it.device, it.reason]);
    let text = match reply.cleared.len() {
        0 => "There was no fault to clear.".into(),
        _ => output::table(rows),
    };
    super::show(format, &reply, &text)
}

async fn release(
    master: &mut Session,
    request: v1::ReleaseGpusRequest,
    format: Format,
) -> anyhow::Result<()> {
    let node = request.node.clone();
    let reply = master
        .call(request, async |client, request| {
            client.release_gpus(request).await
        })
        .await?;
    if !reply.until.is_empty() && !reply.holders.is_empty() {
        let pods = text::some_of(reply.holders.iter());
        output::warn(format!(
            "these pods still hold a GPU there, which cannot be reset while they use it: {pods}"
        ));
    }
    let text = match reply.until.as_str() {
        "" => format!("The worker of {node} is opening NVML again."),
        until => format!(
            "NVML is closed on {node} until {until}, and its GPUs take no new pod. To end that sooner, use --end."
        ),
    };
    super::show(format, &reply, &text::escape(&text))
}

fn render(gpus: &[v1::Gpu]) -> String {
    let with_detail = |head: String, detail: &str| match detail {
        "" => head,
        _ => format!("{head}: {}", text::shorten(detail, 80)),
    };
    let rows = gpus.iter().cloned().map(|gpu| {
        let cordon = gpu.cordon.map(|cordon| {
            let pending = if cordon.in_force {
                ""
            } else {
                " (not in force)"
            };
            let head = format!("{} by {}{pending}", cordon.since, cordon.by);
            with_detail(head, &cordon.reason)
        });
        [
            gpu.node,
            gpu.index.map(|index| index.to_string()).unwrap_or_default(),
            gpu.uuid,
            gpu.model,
            with_detail(gpu.health, &gpu.ailment),
            with_detail(gpu.last_fault_at, &gpu.last_fault),
            cordon.unwrap_or_default(),
            gpu.repair,
            gpu.owner + if gpu.draining { ", draining" } else { "" },
            text::some_of(gpu.holders.iter()),
        ]
        .map(|cell| if cell.is_empty() { "-".into() } else { cell })
    });
    let titles = [
        "NODE",
        "INDEX",
        "UUID",
        "MODEL",
        "HEALTH",
        "LAST FAULT",
        "CORDONED",
        "REPAIR",
        "OWNER",
        "PODS",
    ];
    titled(titles, rows)
}
