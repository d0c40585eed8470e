//! `nodemark admin gpu`.

use clap::builder::NonEmptyStringValueParser;

use super::{explain::titled, session::Session};
use crate::{api::v1, cli::output::Format, master::GpuHealth, text};

#[derive(Debug, clap::Subcommand)]
pub enum AdminGpuCommand {
    /// List the GPUs, each with its node, model, health, last fault and cordon
    List {
        /// Only those of this node
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        node: Option<String>,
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
}

#[derive(Debug, clap::Args)]
pub struct GpuArgs {
    /// The node's name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    node: String,
    /// The GPU's UUID, as `gpu list` shows it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    uuid: String,
}

pub async fn run(
    master: &mut Session,
    command: AdminGpuCommand,
    format: Format,
) -> anyhow::Result<()> {
    let gpu = match command {
        AdminGpuCommand::List { node } => {
            let node = node.unwrap_or_default();
            let list = master
                .read(v1::ListGpusRequest { node }, async |client, request| {
                    client.list_gpus(request).await
                })
                .await?;
            return super::show(format, &list, &render(&list.gpus));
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
    } else {
        ""
    };
    let done = format!("{verb} {} of {}.{delay}", gpu.uuid, gpu.node);
    super::show(format, &gpu, &text::escape(&done))
}

fn render(gpus: &[v1::Gpu]) -> String {
    if gpus.is_empty() {
        return "No worker has reported a GPU.".into();
    }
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
    ];
    titled(titles, rows)
}
