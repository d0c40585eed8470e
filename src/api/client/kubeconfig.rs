//! Finds the kubeconfig's files, and the cluster and the user that its context names.
//!
//! As in kubectl, an empty string means that a field is not set, and the first file that has a name
//! decides what it means.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, ensure};
use data_encoding::BASE64;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};

use crate::text;

pub const VARIABLE: &str = "KUBECONFIG";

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
fn read_existing(paths: &[PathBuf]) -> anyhow::Result<Vec<(PathBuf, Kubeconfig)>> {
    let mut files = Vec::new();
    for path in paths {
        match Kubeconfig::read_from(path) {
            Ok(file) => files.push((path.clone(), file)),
            Err(KubeconfigError::ReadConfig(error, _))
                if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(read_error(path, error)),
        }
    }
    let names = text::some_of(paths.iter().map(|path| path.display()));
    ensure!(!files.is_empty(), "{names}: no such file");
    Ok(files)
}

/// Says what is wrong with the file at `path` without quoting it, since it holds credentials.
pub fn read_error(path: &Path, error: KubeconfigError) -> anyhow::Error {
    let path = path.display();
    match error {
        KubeconfigError::ReadConfig(error, _) => anyhow!("{path}: {error}"),
        KubeconfigError::Parse(error) => {
            let line = error.location().map_or(1, |location| location.line());
            let cause = error.without_snippet().to_string();
            // The parser puts text from the file in one of these kinds of quotes. The name of a
            // missing field is the only quoted text that is not from the file.
            let is_field = cause.starts_with("missing field");
            let is_quote = |character| !is_field && matches!(character, '`' | '"' | '[');
            let cause = cause.split(is_quote).next().unwrap_or_default();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            anyhow!("{path}:{line}: {}", cause.trim())
        }
        other => anyhow!("{path}: {other}"),
    }
}

fn select_in(files: &[(PathBuf, Kubeconfig)], context: Option<&str>) -> anyhow::Result<Selection> {
    let configs = || files.iter().map(|(_, config)| config);
    let name = non_empty(context)
        .or_else(|| configs().find_map(|config| non_empty(config.current_context.as_deref())))
        .context("it has no current context, and --context is not given")?;
    let context = (configs().flat_map(|config| &config.contexts))
        .find(|it| it.name == name)
        .and_then(|it| it.context.as_ref())
        .with_context(|| format!("it has no context {name:?}"))?;
    let cluster = (configs().flat_map(|config| &config.clusters))
        .find(|it| it.name == context.cluster)
        .and_then(|it| it.cluster.clone())
        .with_context(|| format!("it has no cluster {:?}", context.cluster))?;
    let user = files.iter().find_map(|(path, config)| {
        let name = context.user.as_ref()?;
        let entry = config.auth_infos.iter().find(|it| it.name == *name)?;
        Some(User {
            name: Some(name.clone()),
            file: Some(path.clone()),
            info: entry.auth_info.clone().unwrap_or_default(),
        })
    });
    Ok(Selection {
        cluster,
        user: user.unwrap_or_default(),
    })
}

pub fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}

/// The file that a field names. `kube` resolves an empty field to the kubeconfig's own folder.
pub fn named_file(field: Option<&str>) -> Option<&str> {
    non_empty(field).filter(|path| !path.ends_with('/'))
}

/// The bytes of a field that is given either in base64 or as a file.
pub fn data_or_file(data: Option<&str>, file: Option<&str>) -> anyhow::Result<Option<Vec<u8>>> {
    if let Some(data) = non_empty(data) {
        let data: String = data.split_whitespace().collect();
        let decoded = BASE64.decode(data.as_bytes());
        return decoded.map(Some).context("its data is not base64");
    }
    let read = |file| fs::read(file).with_context(|| format!("cannot read {file}"));
    named_file(file).map(read).transpose()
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
