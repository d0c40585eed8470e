//! The command line: its output, and its error messages.

use serde_json::json;

use crate::support::{Cluster, Host, Master, Output, feature, nodemark, run};

#[track_caller]
fn assert_one_line_error(output: &Output, code: i32, expected_text: &[&str]) {
    output.fails(code, expected_text);
    assert_eq!(
        (output.stderr.lines().count(), output.stdout.as_str()),
        (1, ""),
        "{output:?}"
    );
}

#[tokio::test]
async fn a_startup_error_is_one_line_that_says_what_to_do() {
    let scratch = tempfile::tempdir().unwrap();
    // The port is bound, so that nothing else can take it, but it does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let server = format!("https://{}", socket.local_addr().unwrap());
    let unreachable = json!({
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    });
    let files = [
        ("away", unreachable.to_string()),
        ("zero", "\nnfdApiParallelism: 0".into()),
        ("torn", "core: [".into()),
    ];
    for (name, content) in files {
        std::fs::write(scratch.path().join(name), content).unwrap();
    }
    let cases: [(&[&str], i32, &[&str]); 11] = [
        (
            &["master", "--parallelism", "0"],
            2,
            &["--parallelism", "1 to 1000", "admin pause"],
        ),
        (&["admin", "resize", "-1"], 2, &["1 to 1000"]),
        (
            &["worker", "--node-name=n0", "--master=nowhere"],
            2,
            &["HOST:PORT"],
        ),
        (
            &["worker", "--node-name=../x"],
            2,
            &["--node-name", "lower-case"],
        ),
        (
            &["master", "--config=zero"],
            1,
            &["zero:2", "nfdApiParallelism", "1 to 1000"],
        ),
        (&["master", "--config=missing"], 1, &["missing", "--config"]),
        (
            &["worker", "--node-name=n0", "--config=torn"],
            1,
            &["torn:", "fix the config"],
        ),
        (
            &["features", "--host-root=missing"],
            1,
            &["missing", "--host-root"],
        ),
        (
            &["master", "--kubeconfig=missing"],
            1,
            &["missing", "set --kubeconfig"],
        ),
        (
            &["master", "--kubeconfig=away"],
            1,
            &[&server, "refused", "check that it is up"],
        ),
        (&["admin", "status"], 1, &["set --kubeconfig"]),
    ];
    for (arguments, code, expected_text) in cases {
        assert_one_line_error(
            &run(nodemark(arguments).current_dir(&scratch)).await,
            code,
            expected_text,
        );
    }
    assert_eq!(run(&mut nodemark(&["mastre"])).await.code, 2);
}

#[tokio::test]
async fn a_master_without_its_roles_says_which_to_apply() {
    let cluster = Cluster::acquire().await;
    let kubeconfig = cluster.kubeconfig_of("nodemark-worker").await;
    assert_one_line_error(
        &run(&mut nodemark(&["master", "--kubeconfig", &kubeconfig])).await,
        1,
        &["forbidden", "apply deploy/rbac"],
    );
}

#[tokio::test]
async fn a_flag_overrides_its_variable_which_overrides_the_config_file() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "nfdApiParallelism: 3");
    let kubeconfig = cluster.kubeconfig_of("nodemark-master").await;
    for (variable, flag, expected) in [
        (None, None, 3),
        (Some("4"), None, 4),
        (Some("4"), Some("--parallelism=5"), 5),
    ] {
        let mut command = nodemark(&[
            "master",
            "--listen=127.0.0.1:0",
            "--http-listen=127.0.0.1:0",
        ]);
        command
            .args(flag)
            .envs(variable.map(|value| ("NODEMARK_PARALLELISM", value)));
        command
            .env("NODEMARK_CONFIG", &config)
            .env("KUBECONFIG", &kubeconfig)
            .env("NODEMARK_ENABLE_TAINTS", "1");
        crate::support::Process::start(&mut command)
            .until_logged(&format!("parallelism={expected} "))
            .await;
    }
}

#[tokio::test]
async fn admins_see_nodes_as_tables_and_as_json() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "gpu-1").await;
    cluster.add_node("plain").await;
    let _worker = host.worker(&master).await;
    master.until_metric("nodes", 2).await;

    let status = master.idle().await;
    let expected = json!({"paused": false, "parallelism": 10, "maxQps": 200, "queued": 0, "failed": 0, "connected": 1, "nodes": 2});
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&status[key], value, "{key}");
    }
    assert!(
        master
            .admin(&["status"])
            .await
            .ok()
            .contains("Nodes:     2: 1 connected, 0 silent")
    );

    let owned = (cluster.labels("gpu-1").await.len() - 1).to_string();
    let table = master.admin(&["nodes"]).await.ok();
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|line| line.split_whitespace().take(4).collect())
        .collect();
    let expected = [
        ["NAME", "STATE", "WORKER", "LABELS"],
        ["gpu-1", "current", "connected", &owned],
        ["plain", "current", "none", "0"],
    ];
    assert_eq!(rows, expected);

    let node = master.node("gpu-1").await;
    assert_eq!(
        node["labels"][feature("kernel-version.full")],
        "6.1.0-18-amd64"
    );
    let offline = run(nodemark(&[
        "features",
        "-o",
        "json",
        "--node-name=gpu-1",
        "--plugins=none",
        "--host-root",
    ])
    .arg(&host.root))
    .await;
    assert_eq!(node["features"], offline.json());
    assert!(
        master
            .admin(&["node", "gpu-1"])
            .await
            .ok()
            .contains("class=0302 device=20b0")
    );

    for command in ["node", "requeue", "forget"] {
        assert_one_line_error(
            &master.admin(&[command, "gpu1"]).await,
            1,
            &["NotFound", "did you mean gpu-1?"],
        );
    }
    assert_eq!(
        master.admin(&["requeue", "-o", "json"]).await.json(),
        json!({"requeued": 2})
    );
}

#[tokio::test]
async fn the_demo_shows_labels_and_a_pause_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let mut demo = tokio::process::Command::new(format!("{}/scripts/demo", crate::support::ROOT));
    demo.env("NODEMARK_BIN", env!("CARGO_BIN_EXE_nodemark"))
        .env("TMPDIR", scratch.path());
    let output = demo.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let shown = String::from_utf8(output.stdout).unwrap();
    let (before, after) = shown.split_once("A resume applies it").unwrap();
    assert!(before.contains(&feature("kernel-version.full=")), "{shown}");
    let has_rack = |part: &str| {
        part.lines()
            .any(|line| line.starts_with("node-1") && line.ends_with("a7"))
    };
    assert!(!has_rack(before) && has_rack(after), "{shown}");
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn the_kubectl_plugin_works_with_or_without_the_admin_subcommand() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let folder = cluster.scratch.path();
    let link = folder.join("kubectl-nodemark");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_nodemark"), link).unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let plugin = async |arguments: &[&str]| {
        let mut command = tokio::process::Command::new("kubectl");
        command.arg("nodemark").args(arguments).env("PATH", &path);
        command.env("KUBECONFIG", cluster.kubeconfig());
        run(command.env("NODEMARK_MASTER", &master.address)).await
    };
    for arguments in [
        &["status", "-o", "json"][..],
        &["-o", "json", "status"],
        &["admin", "status", "-o", "json"],
    ] {
        assert_eq!(plugin(arguments).await.json()["paused"], false);
    }
    let help = plugin(&["--help"]).await.ok();
    assert!(
        help.contains("Usage: kubectl nodemark [OPTIONS]") && help.contains("\n  pause "),
        "{help}"
    );
    let help = plugin(&["labels", "--help"]).await.ok();
    assert!(help.contains("Usage: kubectl nodemark labels"), "{help}");
    let typo = plugin(&["stauts"]).await;
    assert!(
        typo.code == 2 && typo.stderr.contains("'status'"),
        "{typo:?}"
    );
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let script = run(&mut nodemark(&["completions", "bash"])).await.ok();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script).unwrap();
    let mut bash = tokio::process::Command::new("bash");
    bash.current_dir(&folder).arg("-c").arg(
        r#"source ./script; COMP_WORDS=(nodemark admin pause --rea) COMP_CWORD=3
        _nodemark nodemark --rea pause; echo "${COMPREPLY[@]}""#,
    );
    assert_eq!(run(&mut bash).await.ok(), "--reason\n");
    for shell in ["zsh", "fish"] {
        let script = run(&mut nodemark(&["completions", shell])).await.ok();
        assert!(script.contains("requeue"), "{shell}");
    }
    let unknown = run(&mut nodemark(&["completions", "csh"])).await;
    assert_one_line_error(&unknown, 2, &["csh", "bash"]);
}

#[tokio::test]
async fn the_version_names_a_commit_of_this_repository() {
    let version = run(&mut nodemark(&["--version"])).await.ok();
    let rest = version.strip_prefix(concat!("nodemark ", env!("CARGO_PKG_VERSION")));
    let commit = rest
        .unwrap()
        .split([' ', '(', ')', '\n'])
        .rfind(|word| !word.is_empty());
    let root = std::path::Path::new(crate::support::ROOT);
    if let Some(given) = option_env!("NODEMARK_COMMIT").filter(|it| !it.is_empty()) {
        assert_eq!(commit, Some(given));
    } else if root.join(".git").exists() {
        let mut git = tokio::process::Command::new("git");
        git.current_dir(root)
            .args(["cat-file", "-t", commit.unwrap()]);
        assert_eq!(run(&mut git).await.ok(), "commit\n");
    }
}
