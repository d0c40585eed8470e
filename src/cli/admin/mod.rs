//! `nodemark admin`.

pub mod explain;
mod export;
mod fleet;
mod gpu;
mod hand_back;
mod nodes;
mod pause;
mod plan;
mod render;
mod session;
mod wait;

use serde::Serialize;
use serde_json::json;

use self::session::{AccessFlags, Session};
use super::output::{self, Format};
use crate::{api::v1, gocompat::duration::GoDuration, master::config::Parallelism};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: AdminCommand,
    /// How to print
    #[arg(
        long,
        short,
        value_name = "FORMAT",
        default_value = "text",
        global = true
    )]
    output: Format,
    #[command(flatten)]
    access: AccessFlags,
}

#[derive(Debug, clap::Subcommand)]
enum AdminCommand {
    /// Show whether the master is paused, how many updates are queued, and what needs attention
    Status {
        /// First wait until the queue is empty
        #[arg(long)]
        wait: bool,
        /// Give up waiting after this long, and exit with 1 [default: never]
        #[arg(long, value_name = "DURATION", requires = "wait")]
        timeout: Option<GoDuration>,
    },
    /// Stop all writes; returns when none is in flight, and the pause survives a restart
    Pause(pause::Options),
    /// End a pause, and try failed nodes again
    Resume,
    /// Set how many Nodes are updated at once; this lasts until the configured parallelism changes
    Resize {
        #[arg(value_name = "N", allow_negative_numbers = true)]
        parallelism: Parallelism,
    },
    /// List the nodes
    Nodes(nodes::Options),
    /// Show one node: its state, what nodemark owns on it, and its features
    Node {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Show where each label, annotation, resource and taint of a node is from, or why it is missing
    Explain(explain::Options),
    /// Show what would change on the Nodes under the current rules, or proposed ones; writes nothing
    Plan(plan::Options),
    /// Group the nodes by the values of a feature, or by how many of some device they have
    Query(fleet::QueryOptions),
    /// Show the nodes that differ from the others of their pool, those that lack hardware first
    Outliers(fleet::OutliersOptions),
    /// Show the recent changes of a node's labels, annotations, resources and taints, and their causes
    History(fleet::HistoryOptions),
    /// Print the nodes' features as NodeFeatures, for jq or for `nodemark labels --from`
    Export(fleet::SelectorFlag),
    /// Release changes that the brake holds, or accept the loss of objects whose CRD was deleted
    Approve {
        /// A held key or a CRD, as `status` names it
        #[arg(value_name = "KEY", required_unless_present = "all", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        keys: Vec<String>,
        /// Every key that the brake holds
        #[arg(long)]
        all: bool,
    },
    /// List the cluster's GPUs, and take one out of scheduling
    #[command(subcommand)]
    Gpu(gpu::AdminGpuCommand),
    /// Queue an update of one node, or of all nodes
    Requeue {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: Option<String>,
    },
    /// Drop the report of a worker that will not return, and the labels that came from it
    Forget {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Go back to NFD: pause, and write temporary NodeFeatures so that NFD's master keeps every label
    HandBack(hand_back::Options),
}

pub async fn run(
    Options {
        command,
        output,
        access,
    }: Options,
) -> anyhow::Result<()> {
    if let AdminCommand::HandBack(options) = &command
        && options.finish
    {
        return hand_back::finish(&access, options, output).await;
    }
    let mut master = Session::open(access).await?;
    let status = match command {
        AdminCommand::Status {
            wait: true,
            timeout,
        } => wait::until_idle(&mut master, timeout.and_then(GoDuration::positive)).await?,
        AdminCommand::Status { .. } => master.status().await?,
        AdminCommand::Pause(options) => pause::run(&mut master, options).await?,
        AdminCommand::Resume => {
            master
                .call(v1::ResumeRequest {}, async |client, request| {
                    client.resume(request).await
                })
                .await?
        }
        AdminCommand::Resize { parallelism } => {
            let request = v1::ResizeRequest {
                parallelism: parallelism.0.get().try_into()?,
            };
            master
                .call(request, async |client, request| {
                    client.resize(request).await
                })
                .await?
        }
        AdminCommand::Nodes(options) => return nodes::run(&mut master, options, output).await,
        AdminCommand::Gpu(command) => return gpu::run(&mut master, command, output).await,
        AdminCommand::Approve { keys, all } => {
            let reply = master
                .call(v1::ApproveRequest { keys, all }, async |client, request| {
                    client.approve(request).await
                })
                .await?;
            return show(output, &reply, &render::approval(&reply));
        }
        AdminCommand::Node { name } => {
            let request = v1::GetNodeRequest {
                name,
                report_only: false,
            };
            let node = master
                .read(request, async |client, request| {
                    client.get_node(request).await
                })
                .await?;
            return show(output, &render::NodeJson::from(&node), &render::node(&node));
        }
        AdminCommand::Explain(options) => return explain::run(&mut master, options, output).await,
        AdminCommand::Plan(options) => return plan::run(&mut master, options, output).await,
        AdminCommand::Query(options) => return fleet::query(&mut master, options, output).await,
        AdminCommand::Outliers(options) => {
            return fleet::outliers(&mut master, options, output).await;
        }
        AdminCommand::History(options) => {
            return fleet::history(&mut master, options, output).await;
        }
        AdminCommand::Export(selector) => return export::run(&mut master, selector, output).await,
        AdminCommand::HandBack(options) => {
            return hand_back::start(&mut master, options, output).await;
        }
        AdminCommand::Requeue { name } => {
            let request = v1::RequeueRequest {
                name: name.unwrap_or_default(),
            };
            let reply = master
                .call(request, async |client, request| {
                    client.requeue(request).await
                })
                .await?;
            return show(output, &reply, &format!("Nodes queued: {}", reply.requeued));
        }
        AdminCommand::Forget { name } => {
            let request = v1::ForgetRequest { name: name.clone() };
            master
                .call(request, async |client, request| {
                    client.forget(request).await
                })
                .await?;
            let done = format!(
                "Forgot the worker of {name}. Its labels are removed in the node's next update, which is queued."
            );
            return show(output, &json!({"forgotten": name}), &done);
        }
    };
    show(output, &status, &render::status(&status))
}

/// Prints `value` as JSON, or else `text`, as `format` asks.
fn show(format: Format, value: &impl Serialize, text: &str) -> anyhow::Result<()> {
    match format {
        Format::Json => output::print_json(value),
        Format::Text => output::print(text),
    }
}
