//! Generates the gRPC code, finds the commit for `--version`, and marks the tests that cannot run
//! here. `protox` parses the `.proto` files, so no `protoc` is needed.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// These are printed as they are by `nodemark admin -o json`.
const PRINTED: [&str; 14] = [
    "Status",
    "Hold",
    "StartupWait",
    "Outage",
    "ApproveResponse",
    "ListGpusResponse",
    "Gpu",
    "GpuCordon",
    "ClearGpuResponse",
    "ClearedFault",
    "ReleaseGpusResponse",
    "ListNodesResponse",
    "NodeSummary",
    "RequeueResponse",
];

/// Likewise, all answers in `inspect.proto`.
const INSPECTED: [&str; 10] = [
    "ExplainResponse",
    "ExplainedItem",
    "Claim",
    "FailedTerm",
    "PlanResponse",
    "NodeSample",
    "PlannedChange",
    "PlannedError",
    "AffectedDaemonSet",
    "HoldSummary",
];

/// Likewise, those in `fleet.proto`.
const OF_FLEET: [&str; 7] = [
    "QueryResponse",
    "QueryGroup",
    "OutliersResponse",
    "Outlier",
    "Difference",
    "HistoryResponse",
    "HistoryEntry",
];

fn main() -> Result<(), Box<dyn Error>> {
    let commit = commit().map_or_else(String::new, |commit| format!(" ({commit})"));
    println!("cargo::rustc-env=NODEMARK_VERSION_SUFFIX={commit}");
    ignore_tests_that_cannot_run();

    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler
        .include_imports(true)
        .include_source_info(true)
        .open_files(["nodemark/v1/report.proto", "nodemark/v1/admin.proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(
        out.join("nodemark.v1.bin"),
        compiler.encode_file_descriptor_set(),
    )?;
    // Opened only now, so that the master's reflection does not offer them.
    compiler.open_files([
        "cri/v1/runtime.proto",
        "kubelet/dra/v1/dra.proto",
        "kubelet/dra_health/v1alpha1/health.proto",
        "kubelet/plugin_registration/v1/registration.proto",
        "kubelet/v1/pod_resources.proto",
        "kubelet/v1beta1/device_plugin.proto",
    ])?;

    // Ordered maps encode the same every time, so equal sets have equal digests.
    let mut generator = tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .field_attribute(
            ".nodemark.v1.ListNodesResponse.next",
            r#"#[serde(skip_serializing_if = "String::is_empty")]"#,
        );
    for message in PRINTED.into_iter().chain(INSPECTED).chain(OF_FLEET) {
        generator = generator.message_attribute(
            format!(".nodemark.v1.{message}"),
            r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#,
        );
    }
    Ok(generator.compile_fds(compiler.file_descriptor_set())?)
}

/// Rust decides at compile time whether a test is ignored. So each thing that tests may lack is a
/// `cfg`, which is set from the variables that `scripts/test` describes.
fn ignore_tests_that_cannot_run() {
    let is_set = |variable| {
        println!("cargo::rerun-if-env-changed={variable}");
        env::var_os(variable).is_some_and(|value| !value.is_empty())
    };
    for (cfg, is_lacking) in [
        ("no_cases", !is_set("NODEMARK_CASES")),
        ("no_chart", is_set("NODEMARK_NO_CHART")),
        ("no_lab", is_set("NODEMARK_NO_LAB")),
        ("no_proxies", is_set("NODEMARK_NO_PROXIES")),
    ] {
        println!("cargo::rustc-check-cfg=cfg({cfg})");
        if is_lacking {
            println!("cargo::rustc-cfg={cfg}");
        }
    }
}

fn commit() -> Option<String> {
    println!("cargo::rerun-if-env-changed=NODEMARK_COMMIT");
    let given = env::var("NODEMARK_COMMIT").unwrap_or_default();
    let given = given.split_whitespace().next().map(Into::into);
    given.or_else(checked_out).or_else(packaged)
}

fn checked_out() -> Option<String> {
    // Otherwise git would describe whatever repository the sources were unpacked in.
    if !Path::new(".git").exists() {
        return None;
    }
    let commit = git(&["rev-parse", "--short=12", "HEAD"])?;
    // Rerunning this script recompiles the whole crate, which is too slow to do after each commit.
    if env::var("PROFILE").is_ok_and(|profile| profile == "debug") {
        return Some(format!("debug build, first made at {commit}"));
    }
    let branch = git(&["symbolic-ref", "HEAD"]);
    let names = ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref());
    let paths = names.filter_map(|name| git(&["rev-parse", "--git-path", name]));
    // To Cargo, a file that is missing has always changed.
    for path in paths.filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
    Some(commit)
}

/// As `cargo package` recorded it.
fn packaged() -> Option<String> {
    let record = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    let hash = record.split_once(r#""sha1""#)?.1.split('"').nth(1)?;
    hash.get(..12).map(Into::into)
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim().into())
}
