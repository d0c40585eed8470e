//! Which files make up the kubeconfig, and what their fields mean.

use serde_json::json;

use super::{assert_both, assert_hides, kubeconfig, kubeconfig_file, list_nodes, server_address};
use crate::support::Cluster;

#[tokio::test]
async fn missing_files_are_skipped_and_the_first_file_with_a_name_wins() {
    let cluster = Cluster::acquire().await;
    let good = kubeconfig_file(&cluster, &json!({}), &json!({"token": "admin"}));
    let absent = format!("{good}.absent");
    // kubectl writes an empty context into a file that it creates for a user alone.
    let user_alone = |token: &str| {
        let users = json!([{"name": "admin", "user": {"token": token}}]);
        let config = json!({"current-context": "", "clusters": null, "users": users});
        cluster.file(token, &config.to_string())
    };
    let (right, wrong) = (user_alone("admin"), user_alone("wrong"));
    let (empty, broken) = (
        cluster.file("empty", ""),
        cluster.file("broken", "users: ["),
    );
    for (works, files) in [
        (true, format!("{good}:{absent}")),
        (true, format!(":{absent}:{empty}:{good}:{wrong}")),
        (true, format!("{right}:{wrong}:{good}")),
        (false, format!("{wrong}:{good}")),
        (false, format!("{good}:{broken}")),
    ] {
        assert_both(works, &files, &[]).await;
    }
    let none = list_nodes(&format!("{absent}:{absent}2"), &[]).await;
    none.fails(1, &[&absent, "no such file"]);
}

#[tokio::test]
async fn fields_mean_what_they_do_to_kubectl() {
    let cluster = Cluster::acquire().await;
    let (address, admin) = (server_address(&cluster), json!({"token": "admin"}));
    cluster.file("token", "admin\n");
    let unset = json!({"certificate-authority-data": "", "tls-server-name": "", "proxy-url": ""});
    let insecure = json!({"certificate-authority": null, "insecure-skip-tls-verify": true});
    for (works, fields, user) in [
        (false, json!({"server": address}), admin.clone()),
        (
            true,
            unset,
            json!({"token": "admin", "client-key": "", "as": ""}),
        ),
        (true, insecure, admin.clone()),
        (false, json!({"certificate-authority": null}), admin.clone()),
        (false, json!({"tls-server-name": "other.test"}), admin),
        (true, json!({}), json!({"tokenFile": "token"})),
        (
            true,
            json!({}),
            json!({"tokenFile": "token", "token": "old"}),
        ),
        (
            true,
            json!({}),
            json!({"token": "admin", "as": "me", "as-groups": ["system:masters"]}),
        ),
        (false, json!({}), json!({"token": "admin", "as": "nobody"})),
    ] {
        eprintln!("{fields} {user}");
        assert_both(works, &kubeconfig_file(&cluster, &fields, &user), &[]).await;
    }
}

#[tokio::test]
async fn a_mistake_in_a_kubeconfig_is_named_without_its_credentials() {
    const SECRET: &str = "hunter2";
    let cluster = Cluster::acquire().await;
    let with = |fields, user| kubeconfig(&cluster, &fields, &user).to_string();
    let with_user = |user| with(json!({}), user);
    let server = format!("https://me:{SECRET}@{}", server_address(&cluster));
    let pem = |label| format!("-----BEGIN {label}-----\n{SECRET}!\n-----END {label}-----\n");
    let (certificate, mode) = (cluster.file("bad.crt", &pem("CERTIFICATE")), json!(SECRET));
    for (config, cause) in [
        (with_user(json!(SECRET)), "bad: invalid type"),
        (
            format!("users:\n- name: a\n  user: {{token: '{SECRET}}}\n"),
            "bad:",
        ),
        (
            with_user(json!({"auth-provider": {"config": {"a": SECRET}}})),
            "missing field `name`",
        ),
        (
            with_user(json!({"exec": {"interactiveMode": mode}})),
            "unknown variant",
        ),
        (
            with_user(json!({"token": format!("{SECRET}\n{SECRET}")})),
            "not one line",
        ),
        (with_user(json!({"token": SECRET})), "does not accept"),
        (
            with_user(json!({"client-key-data": format!("{SECRET}!")})),
            "client-key: its data is not base64",
        ),
        (
            with_user(json!({"client-certificate": certificate})),
            "no valid PEM",
        ),
        (
            with_user(json!({"auth-provider": {"name": "gcp"}})),
            "use the cloud's exec plugin",
        ),
        (
            with(
                json!({"server": server, "tls-server-name": "other.test"}),
                json!({}),
            ),
            "not valid for name",
        ),
        (
            with(json!({"server": format!("https://me:{SECRET}")}), json!({})),
            "its server is not",
        ),
        (
            with(
                json!({"proxy-url": format!("http://me:{SECRET}")}),
                json!({}),
            ),
            "proxy-url: it is not",
        ),
        (
            with(
                json!({"proxy-url": format!("ftp://me:{SECRET}@a.test")}),
                json!({}),
            ),
            "proxy-url: its scheme",
        ),
    ] {
        let output = list_nodes(&cluster.file("bad", &config), &[]).await;
        output.fails(1, &[cause]);
        assert_hides(&output, SECRET);
    }
}

#[tokio::test]
async fn a_token_is_not_sent_without_tls() {
    use tokio::io::AsyncReadExt as _;

    let cluster = Cluster::acquire().await;
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fields = json!({"server": format!("http://{}", server.local_addr().unwrap())});
    let kubeconfig = kubeconfig_file(&cluster, &fields, &json!({"token": "hunter2"}));
    let first_request = async move {
        let (mut stream, _) = server.accept().await.unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
        String::from_utf8(head).unwrap()
    };
    let (request, _) = tokio::join!(first_request, super::list_nodes(&kubeconfig, &[]));
    assert!(request.starts_with("GET /version"), "{request}");
    assert!(!request.contains("hunter2"), "{request}");
}

#[tokio::test]
async fn a_repeated_key_and_mistakes_in_unused_entries_are_harmless() {
    let cluster = Cluster::acquire().await;
    let mut config = kubeconfig(&cluster, &json!({}), &json!({"token": "admin"}));
    let exec = json!({"command": "absent", "interactiveMode": ""});
    for (list, unused) in [
        (
            "users",
            json!({"name": "old", "user": {"auth-provider": {"name": "gcp", "config": null}}}),
        ),
        ("users", json!({"name": "plugin", "user": {"exec": exec}})),
        (
            "contexts",
            json!({"name": "old", "context": {"user": "old"}}),
        ),
    ] {
        config[list].as_array_mut().unwrap().push(unused);
    }
    let yaml = serde_saphyr::to_string(&config).unwrap();
    let file = cluster.file("untidy", &format!("current-context: old\n{yaml}"));
    assert_both(true, &file, &[]).await;
}
