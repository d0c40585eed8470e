//! Finds the kubeconfig's files, and the cluster and the user that its context names.
//!
//! As in kubectl, null or an empty string means that a field is not set, and the first file that has a name
//! decides what it means.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, ensure};
use data_encoding::BASE64;
use kube::config::{AuthInfo, Cluster};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use crate::{files::yaml, text};

pub const VARIABLE: &str = "KUBECONFIG";
/// A file with thousands of clusters and their certificates fits.
const MAX_BYTES: usize = 64 << 20;
const COMMAND_FIELD: &str = "/exec/command";
const PATH_FIELDS: [&str; 5] = [
    "/certificate-authority",
    "/client-certificate",
    "/client-key",
    "/tokenFile",
    COMMAND_FIELD,
];

/// What the context in use names.
pub struct Selection {
    pub cluster: Cluster,
    pub user: User,
}

/// An entry of a kubeconfig's `users`. The default one has no credential.
#[derive(Default)]
pub struct User {
    pub name: Option<String>,
    /// The file that has the entry.
    pub file: Option<PathBuf>,
    pub info: AuthInfo,
}

/// Reads `file`, or else the files in `KUBECONFIG`, or else `~/.kube/config`, and looks up `context`
/// or else the current one.
pub fn select(file: Option<&Path>, context: Option<&str>) -> anyhow::Result<Selection> {
    let paths = file.map_or_else(default_paths, |file| vec![file.into()]);
    select_in(&read_existing(&paths)?, context)
}

fn default_paths() -> Vec<PathBuf> {
    let listed = env::var_os(VARIABLE).unwrap_or_default();
    let mut paths: Vec<_> = env::split_paths(&listed).collect();
    paths.retain(|path| !path.as_os_str().is_empty());
    if paths.is_empty() {
        paths.push(env::home_dir().unwrap_or("~".into()).join(".kube/config"));
    }
    paths
}

/// Reads those of `paths` that exist, of which there must be one.
fn read_existing(paths: &[PathBuf]) -> anyhow::Result<Vec<(&Path, Value)>> {
    let mut files = Vec::new();
    for path in paths.iter().filter(|it| it.try_exists().unwrap_or(true)) {
        let mut content = read(path)?;
        remove_unset(&mut content);
        files.push((path.as_path(), content));
    }
    let names = text::some_of(paths.iter().map(|path| path.display()));
    ensure!(!files.is_empty(), "{names}: no such file");
    Ok(files)
}

/// Parses the file at `path`. Its entries are not decoded, since a mistake in an unused one is
/// harmless.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    let text = yaml::read_text(path, MAX_BYTES)?;
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
    };
    let documents = serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line());
        let cause = without_quotes(&error.without_snippet().to_string());
        anyhow!("{}:{line}: {cause}", path.display())
    })?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

/// Cuts a parser's message off where it begins to quote the file, which holds credentials.
fn without_quotes(cause: &str) -> String {
    // The name of a missing field is the only quoted text that is not from the file.
    let is_field = cause.starts_with("missing field");
    let is_quote = |character| !is_field && matches!(character, '`' | '"' | '[');
    let cause = cause.split(is_quote).next().unwrap_or_default();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    cause.trim().into()
}

fn remove_unset(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null() && *field != "");
            fields.values_mut().for_each(remove_unset);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_unset),
        _ => {}
    }
}

/// The first file that has a `kind`, such as `user`, of this `name`, and that entry's content.
fn find<'a>(files: &[(&'a Path, Value)], kind: &str, name: &str) -> Option<(&'a Path, Value)> {
    files.iter().find_map(|(path, file)| {
        let mut entries = file.get(format!("{kind}s"))?.as_array()?.iter();
        let entry = entries.find(|entry| entry["name"] == name)?;
        Some((*path, entry.get(kind).cloned().unwrap_or(json!({}))))
    })
}

/// Decodes an entry of `file`, whose paths are relative to that file's folder.
fn decode<T: DeserializeOwned>(file: &Path, mut entry: Value) -> anyhow::Result<T> {
    for pointer in PATH_FIELDS {
        if let Some(Value::String(path)) = entry.pointer_mut(pointer)
            // A command without a slash is looked for on `PATH`.
            && (pointer != COMMAND_FIELD || path.contains('/'))
        {
            let folder = file.parent().unwrap_or(file);
            *path = folder.join(&*path).to_string_lossy().into();
        }
    }
    serde_json::from_value(entry)
        .map_err(|error| anyhow!("{}: {}", file.display(), without_quotes(&error.to_string())))
}

fn select_in(files: &[(&Path, Value)], context: Option<&str>) -> anyhow::Result<Selection> {
    let name = non_empty(context)
        .or_else(|| (files.iter()).find_map(|(_, file)| file["current-context"].as_str()))
        .context("it has no current context, and --context is not given")?;
    let (_, context) =
        find(files, "context", name).with_context(|| format!("it has no context {name:?}"))?;
    let name = context["cluster"].as_str().unwrap_or_default();
    let (file, cluster) =
        find(files, "cluster", name).with_context(|| format!("it has no cluster {name:?}"))?;
    let cluster = decode(file, cluster).with_context(|| format!("cluster {name:?}"))?;
    let name = context["user"].as_str().unwrap_or_default();
    let user = match find(files, "user", name) {
        Some((file, user)) => User {
            name: Some(name.into()),
            file: Some(file.into()),
            info: decode(file, user).with_context(|| format!("user {name:?}"))?,
        },
        None => User::default(),
    };
    Ok(Selection { cluster, user })
}

pub fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}

/// The bytes of a field that is given either in base64 or as a file.
pub fn data_or_file(data: Option<&str>, file: Option<&str>) -> anyhow::Result<Option<Vec<u8>>> {
    if let Some(data) = non_empty(data) {
        let data: String = data.split_whitespace().collect();
        let decoded = BASE64.decode(data.as_bytes());
        return decoded.map(Some).context("its data is not base64");
    }
    let read = |file| fs::read(file).with_context(|| format!("cannot read {file}"));
    non_empty(file).map(read).transpose()
}

/// The certificates in `pem`, of which there must be one.
pub fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem)
        .map(Result::ok)
        .collect();
    (all.filter(|all| !all.is_empty())).context("it holds no valid PEM certificate")
}

/// The certificates of [`data_or_file`], in DER.
pub fn authorities(data: Option<&str>, file: Option<&str>) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
    let Some(pem) = data_or_file(data, file)? else {
        return Ok(None);
    };
    Ok(Some(
        certificates(&pem)?.iter().map(|it| it.to_vec()).collect(),
    ))
}
