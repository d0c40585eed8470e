//! `nodemark admin pause`.

use super::session::Session;
use crate::{api::v1, cli::output, gocompat::duration::GoDuration};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The reason, which `status` shows
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Resume by itself after this long, such as 30m [default: never]
    #[arg(long = "for", value_name = "DURATION", allow_hyphen_values = true, value_parser = whole_seconds)]
    seconds: Option<u32>,
    /// Go on labelling nodes that have none of nodemark's labels, so that autoscaling works
    #[arg(long)]
    allow_new_nodes: bool,
}

/// Parses a duration, and rounds it up to whole seconds.
pub fn whole_seconds(text: &str) -> Result<u32, String> {
    let length = (text.parse::<GoDuration>()).map_err(|error| error.to_string())?;
    let seconds = (length.positive()).map(|length| length.as_nanos().div_ceil(1_000_000_000));
    let seconds = seconds.and_then(|seconds| seconds.try_into().ok());
    seconds.ok_or_else(|| "give a duration above 0 and under 100 years, such as 30m".into())
}

pub async fn run(master: &mut Session, options: Options) -> anyhow::Result<v1::Status> {
    if options.seconds.is_some() {
        let before = master.status().await?;
        if before.paused && before.paused_until.is_empty() {
            output::warn(
                "the pause had no time limit, and now has one; to remove the limit, run `pause` without --for",
            );
        }
    }
    let request = v1::PauseRequest {
        reason: options.reason.unwrap_or_default(),
        seconds: options.seconds.unwrap_or(0),
        allow_new_nodes: options.allow_new_nodes,
    };
    master
        .call(request, async |client, request| client.pause(request).await)
        .await
}
