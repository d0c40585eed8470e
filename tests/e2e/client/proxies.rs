//! Proxies between nodemark and the API server.

use data_encoding::BASE64;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{
    assert_both, assert_hides, assert_rule_edit_lands, kubeconfig_file, master_token,
    server_address, tls_acceptor,
};
use crate::support::{Cluster, ForwardProxy, Host, Master, nodemark, run};

/// Fields for a cluster whose address the proxy variables apply to. They never apply to a loopback
/// address, and `0.0.0.0` is none, although Linux takes a connection to it to 127.0.0.1.
fn not_loopback(cluster: &Cluster) -> Value {
    let address = server_address(cluster).replace("127.0.0.1", "0.0.0.0");
    json!({"server": format!("https://{address}"), "tls-server-name": "localhost"})
}

/// The URL of a proxy that is down. Its port is bound, so that nothing else can take it.
fn proxy_that_is_down() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (
        format!("http://me:{}@{address}", ForwardProxy::PASSWORD),
        socket,
    )
}

#[tokio::test]
#[cfg_attr(no_proxies, ignore = "needs tinyproxy and microsocks")]
async fn a_master_and_admin_pause_work_through_an_http_proxy_and_a_socks_proxy() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("n0").await;
    let (admin, own) = (
        json!({"token": "admin"}),
        json!({"token": master_token(&cluster).await}),
    );
    let by_variable = kubeconfig_file(&cluster, &not_loopback(&cluster), &admin);
    for (kind, proxy) in [
        ("HTTP", ForwardProxy::http().await),
        ("SOCKS", ForwardProxy::socks().await),
    ] {
        let proxied = json!({"proxy-url": proxy.url});
        let mut master =
            Master::launch(&cluster, &kubeconfig_file(&cluster, &proxied, &own), &[]).await;
        assert_rule_edit_lands(&cluster, kind).await;
        assert!(proxy.tunnels().contains(&server_address(&cluster)));

        let by_field = kubeconfig_file(&cluster, &proxied, &admin);
        let wrong = proxy.url.replace(ForwardProxy::PASSWORD, "hunter2-wrong");
        let admin = async |verb, kubeconfig: &str, variable: &str| {
            let mut command = nodemark(&["admin", verb, "-o", "json", "--log-level=trace"]);
            let output = run(command
                .env("KUBECONFIG", kubeconfig)
                .env("HTTPS_PROXY", variable))
            .await;
            assert_hides(&output, ForwardProxy::PASSWORD);
            assert_hides(&output, &BASE64.encode(b"me:hunter"));
            output
        };
        let refused = admin("pause", &by_variable, &wrong).await;
        refused.fails(1, &[&format!("{kind} proxy {}", proxy.address)]);
        assert_eq!(master.status().await["paused"], false);
        assert_eq!(
            admin("pause", &by_variable, &proxy.url).await.json()["paused"],
            true
        );
        assert_eq!(master.status().await["paused"], true);
        assert_eq!(
            admin("resume", &by_field, &wrong).await.json()["paused"],
            false
        );

        assert_both(true, &by_variable, &[("HTTPS_PROXY", &proxy.url)]).await;
        master.process.kill().await;
        cluster
            .send("DELETE", crate::support::LEASE, Value::Null)
            .await;
    }
}

#[tokio::test]
#[cfg_attr(no_proxies, ignore = "needs tinyproxy and microsocks")]
async fn a_proxy_is_reached_over_tls_if_its_url_says_https() {
    let cluster = Cluster::acquire().await;
    let proxy = ForwardProxy::http().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let front = listener.local_addr().unwrap().to_string();
    let (acceptor, behind) = (tls_acceptor(&cluster), proxy.address.clone());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (handshake, behind) = (acceptor.accept(stream), behind.clone());
            tokio::spawn(async move {
                let mut plain = TcpStream::connect(behind).await?;
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain).await
            });
        }
    });
    let url = proxy.url.replace(&proxy.address, &front);
    for (works, url) in [(true, url.replace("http:", "https:")), (false, url)] {
        let config = kubeconfig_file(
            &cluster,
            &json!({"proxy-url": url}),
            &json!({"token": "admin"}),
        );
        assert_both(works, &config, &[]).await;
    }
}

#[tokio::test]
async fn the_proxy_variables_choose_what_they_do_for_kubectl() {
    let cluster = Cluster::acquire().await;
    let ((down, _socket), admin) = (proxy_that_is_down(), json!({"token": "admin"}));
    let remote = kubeconfig_file(&cluster, &not_loopback(&cluster), &admin);
    let own_port = server_address(&cluster).replace("127.0.0.1", "0.0.0.0");
    let (proxy, bare) = (("HTTPS_PROXY", &*down), down.replace("http://", ""));
    let cases: [(bool, &[_]); 11] = [
        (false, &[proxy]),
        (false, &[("https_proxy", &bare), ("HTTPS_PROXY", "")]),
        (true, &[("HTTP_PROXY", &down), ("ALL_PROXY", &down)]),
        (true, &[proxy, ("NO_PROXY", "0.0.0.0")]),
        (true, &[proxy, ("no_proxy", " .svc,, 0.0.0.0/8 ,")]),
        (true, &[proxy, ("NO_PROXY", "<local>,*")]),
        (true, &[proxy, ("NO_PROXY", &own_port)]),
        (false, &[proxy, ("NO_PROXY", "0.0.0.0:1")]),
        (false, &[proxy, ("NO_PROXY", "10.0.0.0/8,localhost,0.*")]),
        (false, &[proxy, ("NO_PROXY", "a.test 0.0.0.0")]),
        (false, &[proxy, ("NO_PROXY", "a.test"), ("no_proxy", "*")]),
    ];
    for (is_direct, variables) in cases {
        let output = assert_both(is_direct, &remote, variables).await;
        assert_hides(&output, ForwardProxy::PASSWORD);
        if !is_direct {
            output.fails(1, &["HTTP proxy 127.0.0.1:", "refused"]);
        }
    }
    let malformed = assert_both(false, &remote, &[("HTTPS_PROXY", "me:hunter2@two words")]).await;
    malformed.fails(1, &["HTTPS_PROXY", "not a URL"]);
    assert_hides(&malformed, "hunter2");
    let loopback = kubeconfig_file(&cluster, &json!({}), &admin);
    assert_both(true, &loopback, &[proxy]).await;
    let by_field = kubeconfig_file(&cluster, &json!({"proxy-url": down}), &admin);
    assert_both(false, &by_field, &[("NO_PROXY", "*")]).await;
}

#[tokio::test]
async fn workers_and_admins_reach_the_master_without_the_proxy() {
    let cluster = Cluster::acquire().await;
    let (down, _socket) = proxy_that_is_down();
    let names = [
        "HTTPS_PROXY",
        "https_proxy",
        "HTTP_PROXY",
        "ALL_PROXY",
        "grpc_proxy",
    ];
    let variables = names.map(|name| (name, &down));
    let master = Master::start(&cluster, &[]).await;
    // A loopback address would be exempt from the proxy anyway. See `not_loopback`.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("--master=0.0.0.0:{}", listener.local_addr().unwrap().port());
    let behind = master.address.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut master = TcpStream::connect(&behind).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut stream, &mut master).await },
            );
        }
    });

    let mut worker = Host::new(&cluster, "n0").await.command(&master);
    run(worker.args(["--oneshot", &address]).envs(variables))
        .await
        .ok();
    master.until_reports(1).await;
    let mut admin = nodemark(&["admin", "status", &address]);
    run(admin
        .env("KUBECONFIG", cluster.kubeconfig())
        .envs(variables))
    .await
    .ok();
}
