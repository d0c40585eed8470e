//! Parses the command line, and gives each flag an environment variable.

use std::{env, io::Write, path::Path, process::ExitCode};

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand,
    builder::BoolishValueParser,
    error::{ContextKind, ErrorKind},
};
use clap_complete::Shell;

use super::{admin, gpu, logging, offline, prune};
use crate::{devices::ProviderCommand, master, text, worker};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), env!("NODEMARK_VERSION_SUFFIX"));
/// The file name under which kubectl finds a plugin.
const PLUGIN_FILE: &str = "kubectl-nodemark";
const PLUGIN_COMMAND: &str = "kubectl nodemark";

/// Keeps every Kubernetes Node's labels true to its hardware
#[derive(Debug, Parser)]
#[command(name = "nodemark", version = VERSION, max_term_width = 110)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub logging: logging::Options,
}

/// Inspect and control nodemark's master
#[derive(Debug, Parser)]
#[command(
    name = "nodemark",
    version = VERSION,
    max_term_width = 110,
    after_help = "nodemark's other commands work too, such as `kubectl nodemark labels`."
)]
struct KubectlCommandLine {
    #[command(flatten)]
    admin: admin::Options,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Receive workers' reports, and label the Nodes
    Master(Box<master::Options>),
    /// Discover this machine's features, and report them to the master
    Worker(Box<worker::Options>),
    /// Inspect and control a running master
    Admin(admin::Options),
    /// Print this machine's features; needs no cluster
    Features(offline::FeaturesOptions),
    /// Print the labels that this machine would get; needs no cluster
    Labels(offline::LabelsOptions),
    /// Find the mistakes in rules, configs, feature files and chart values; needs no cluster
    Check(super::check::Options),
    /// Inspect this machine's GPUs, and clear their faults; needs no cluster
    Gpu(gpu::Options),
    #[command(flatten)]
    Provider(ProviderCommand),
    /// Remove all that nodemark owns from every Node; stop the master first
    Prune(prune::Options),
    /// Print a script that completes nodemark's commands and flags in a shell
    Completions {
        /// The shell
        shell: Shell,
    },
}

/// Parses the process's arguments. On `Err`, the help or the usage error has been printed already.
pub fn parse() -> Result<CommandLine, ExitCode> {
    let program = env::args_os().next().unwrap_or_default();
    let parsed = if Path::new(&program).ends_with(PLUGIN_FILE) {
        parse_as_plugin()
    } else {
        parse_with(command())
    };
    parsed.map_err(|error| {
        if matches!(
            error.kind(),
            ErrorKind::ValueValidation | ErrorKind::InvalidValue
        ) {
            // The first paragraph names the flag and what it takes. The usage would only bury that.
            let rendered = error.render().to_string();
            let message = rendered
                .rsplit_once("\n\n")
                .map_or(rendered.as_str(), |(message, _)| message);
            let words: Vec<_> = message.split_whitespace().collect();
            let _ = writeln!(std::io::stderr(), "{}", text::escape(&words.join(" ")));
        } else {
            let _ = error.print();
        }
        if error.use_stderr() {
            ExitCode::from(2)
        } else {
            ExitCode::SUCCESS
        }
    })
}

/// The clap definition of every command and flag.
pub fn command() -> clap::Command {
    with_env_vars(CommandLine::command())
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "nodemark", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Parses the arguments of `kubectl nodemark`. They are tried as an admin command first, so the
/// word `admin` may be left out.
fn parse_as_plugin() -> Result<CommandLine, clap::Error> {
    match parse_with(with_env_vars(KubectlCommandLine::command()).bin_name(PLUGIN_COMMAND)) {
        Ok(KubectlCommandLine { admin, logging }) => Ok(CommandLine {
            command: Command::Admin(admin),
            logging,
        }),
        Err(error) => match error.get(ContextKind::InvalidSubcommand) {
            Some(name)
                if error.kind() == ErrorKind::InvalidSubcommand
                    && Command::has_subcommand(&name.to_string()) =>
            {
                parse_with(command().bin_name(PLUGIN_COMMAND))
            }
            _ => Err(error),
        },
    }
}

fn parse_with<T: FromArgMatches>(command: clap::Command) -> Result<T, clap::Error> {
    T::from_arg_matches(&command.try_get_matches()?)
}

/// Gives `--some-flag` the variable `NODEMARK_SOME_FLAG`, in every command.
fn with_env_vars(command: clap::Command) -> clap::Command {
    command
        .mut_args(with_env_var)
        .mut_subcommands(with_env_vars)
}

fn with_env_var(flag: Arg) -> Arg {
    let Some(long) = flag.get_long() else {
        return flag;
    };
    let mut variable = format!("NODEMARK_{}", long.to_uppercase().replace('-', "_"));
    // NFD's manifests set `NODE_NAME`, so that is accepted too.
    if long == "node-name" && env::var_os(&variable).is_none() && env::var_os("NODE_NAME").is_some()
    {
        variable = "NODE_NAME".into();
    }
    let is_switch = matches!(flag.get_action(), ArgAction::SetTrue) || flag.is_require_equals_set();
    let flag = flag.env(variable).hide_env_values(true);
    if is_switch {
        flag.value_parser(BoolishValueParser::new())
    } else {
        flag
    }
}
