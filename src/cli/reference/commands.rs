//! Writes the reference's sections on commands, from clap's definitions.

use clap::{Arg, Command};

use super::{prose, row};

/// A section for `command`, which is typed as `path`, and one for each command below it.
pub fn sections(command: &Command, path: &str) -> String {
    let about = command.get_about().map(ToString::to_string);
    let about = about.unwrap_or_else(|| panic!("{path} has no help"));
    let operands: Vec<_> = command.get_positionals().map(usage).collect();
    let title = [path, &operands.join(" ")].join(" ");
    let mut text = format!("\n### `{}`\n\n{}.\n", title.trim_end(), prose(&about));

    let has_row = |it: &&Arg| !it.is_hide_set() && (!it.is_positional() || it.get_help().is_some());
    let rows: String = command.get_arguments().filter(has_row).map(flag).collect();
    if !rows.is_empty() {
        text += "\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n";
        text += &rows;
    }
    for subcommand in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        text += &sections(subcommand, &format!("{path} {}", subcommand.get_name()));
    }
    text
}

fn usage(argument: &Arg) -> String {
    let value = argument.get_value_names().and_then(<[_]>::first);
    let value = value.map_or_else(
        || argument.get_id().as_str().to_uppercase(),
        ToString::to_string,
    );
    let count = argument.get_num_args().unwrap_or(1.into());
    let value = if count.max_values() > 1 {
        value + "..."
    } else {
        value
    };
    let short = argument.get_short().map(|short| format!("-{short}, "));
    let short = short.unwrap_or_default();
    match argument.get_long() {
        None if argument.is_required_set() => value,
        None => format!("[{value}]"),
        Some(long) if argument.is_require_equals_set() => format!("{short}--{long}[={value}]"),
        Some(long) if count.takes_values() && count.min_values() == 0 => {
            format!("{short}--{long} [{value}]")
        }
        Some(long) if argument.get_action().takes_values() => format!("{short}--{long} {value}"),
        Some(long) => format!("{short}--{long}"),
    }
}

fn flag(argument: &Arg) -> String {
    let code = |text: &str| format!("`{text}`");
    let help = argument.get_help().map(ToString::to_string);
    let help = help.unwrap_or_else(|| panic!("{} has no help", usage(argument)));
    let (meaning, default) = if let Some((meaning, default)) = help.split_once(" [default: ") {
        (meaning, prose(default.trim_end_matches(']')))
    } else {
        let values = argument.get_default_values().iter();
        let values: Vec<_> = values.map(|it| code(&it.to_string_lossy())).collect();
        (help.as_str(), values.join(", "))
    };
    let mut meaning = prose(meaning);
    if argument.get_action().takes_values() && !argument.is_require_equals_set() {
        let choices = argument.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|it| code(it.get_name())).collect();
        if !choices.is_empty() {
            meaning = format!("{meaning} ({})", choices.join(", "));
        }
    }
    // If `NODE_NAME` is set where the tests run, it has replaced the flag's own variable.
    let variable = argument
        .get_env()
        .map(|name| match name.to_string_lossy().as_ref() {
            "NODE_NAME" => code("NODEMARK_NODE_NAME"),
            name => code(name),
        });
    let default = if argument.is_required_set() {
        "required"
    } else {
        &default
    };
    row(&[
        &code(&usage(argument)),
        &variable.unwrap_or_default(),
        default,
        &meaning,
    ])
}
