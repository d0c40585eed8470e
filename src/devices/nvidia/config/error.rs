//! Why no config can be loaded.

use std::{io, path::PathBuf};

use crate::{
    files::config as config_file,
    text::{escape, shorten},
};

/// The Node label that picks one of the named configs.
const LABEL: &str = "nvidia.com/device-plugin.config";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] config_file::Error),
    #[error("the variable {name}: {}", shown(.cause))]
    Variable { name: &'static str, cause: String },
    #[error("{}: cannot list the NVIDIA configs: {cause}", shown(&.folder.to_string_lossy()))]
    Folder { folder: PathBuf, cause: io::Error },
    #[error("{by} names the NVIDIA config \"{}\", which is not among the available ones: {available}", shown(.name))]
    NoSuchConfig {
        by: &'static str,
        name: String,
        available: String,
    },
    #[error(
        "no NVIDIA config is chosen; set the label {LABEL} or --nvidia-default-config to one of: {available}"
    )]
    NoneChosen { available: String },
}

/// `text`, made safe and short enough for a message.
pub fn shown(text: &str) -> String {
    escape(&shorten(text, 500))
}
