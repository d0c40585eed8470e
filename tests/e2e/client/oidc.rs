//! `auth-provider: oidc`.

use std::{convert::Infallible, fs, os::unix::fs::PermissionsExt as _, sync::Arc};

use http::{Request, Response};
use http_body_util::BodyExt as _;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;

use super::{
    assert_both, assert_hides, kubeconfig, list_nodes, list_nodes_with_kubectl, master_token,
    tls_acceptor,
};
use crate::support::Cluster;

/// A fake issuer that accepts each refresh token once, and the client's secret only in the form.
struct FakeIssuer {
    url: String,
    /// A service account's token, which is a JWT that the API server accepts.
    id_token: String,
    refreshes: Mutex<u32>,
}

impl FakeIssuer {
    async fn start(cluster: &Cluster) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let issuer = Arc::new(Self {
            url: format!("https://{}/realm/", listener.local_addr().unwrap()),
            id_token: master_token(cluster).await,
            refreshes: Mutex::default(),
        });
        let (acceptor, serving) = (tls_acceptor(cluster), issuer.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let issuer = serving.clone();
                let service = service_fn(move |request| issuer.clone().answer(request));
                let stream = TokioIo::new(acceptor.accept(stream).await.unwrap());
                tokio::spawn(http1::Builder::new().serve_connection(stream, service));
            }
        });
        issuer
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<String>, Infallible> {
        let (head, body) = request.into_parts();
        let form = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        let mut fields: Vec<_> = form.split('&').collect();
        fields.sort_unstable();
        let mut refreshes = self.refreshes.lock();
        let token = format!("refresh_token=hunter2%2B{refreshes}");
        let expected = [
            "client_id=cli",
            "client_secret=hunter2%26",
            "grant_type=refresh_token",
            &token,
        ];
        let (status, body) = match head.uri.path() {
            "/realm/.well-known/openid-configuration" => {
                (200, json!({"token_endpoint": format!("{}token", self.url)}))
            }
            "/realm/token" if fields == expected => {
                *refreshes += 1;
                let next = format!("hunter2+{refreshes}");
                (
                    200,
                    json!({"access_token": "unused", "id_token": self.id_token, "refresh_token": next}),
                )
            }
            _ => (
                400,
                json!({"error": "invalid_grant", "error_description": form}),
            ),
        };
        let response = Response::builder()
            .status(status)
            .header("content-type", "application/json");
        Ok(response.body(body.to_string()).unwrap())
    }
}

#[tokio::test]
async fn an_expired_id_token_is_refreshed_and_saved_so_that_kubectl_can_go_on() {
    let cluster = Cluster::acquire().await;
    let issuer = FakeIssuer::start(&cluster).await;
    let expired = cluster.with_lifetime(&issuer.id_token, -3600);
    let settings = json!({
        "idp-issuer-url": issuer.url,
        "idp-certificate-authority": cluster.kubeconfig().with_file_name("ca.crt"),
        "client-id": "cli",
        "client-secret": "hunter2&",
        "id-token": expired,
        "refresh-token": "hunter2+0",
    });
    let user = json!({"auth-provider": {"name": "oidc", "config": settings}});
    let mut config = kubeconfig(&cluster, &json!({}), &user);
    let other =
        json!({"name": "0123", "user": {"tokenFile": "relative", "token": "no", "as": "1e3"}});
    let users = json!({"users": [other, config["users"].take()[0]]}).to_string();
    let file = cluster.file("users", &users);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    let files = format!("{}:{file}", cluster.file("clusters", &config.to_string()));
    let view_other = async || {
        let view = [
            "config",
            "view",
            "--raw",
            "-o",
            "jsonpath={.users[0]}",
            "--kubeconfig",
            &file,
        ];
        cluster.kubectl(&view).await
    };
    let other_before = view_other().await;
    assert!(other_before.contains("relative"), "{other_before}");

    let output = list_nodes(&files, &[]).await;
    assert_hides(&output, "hunter2");
    assert_hides(&output, &issuer.id_token);
    output.ok();
    assert_both(true, &files, &[]).await;
    assert_eq!(*issuer.refreshes.lock(), 1);
    assert_eq!(view_other().await, other_before);
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o600
    );

    // kubectl can refresh with the token that nodemark saved, and nodemark with the one that kubectl
    // did, even if the file cannot be written.
    let expire = || {
        let saved = fs::read_to_string(&file).unwrap();
        fs::write(&file, saved.replace(&issuer.id_token, &expired)).unwrap();
    };
    expire();
    list_nodes_with_kubectl(&files, &[]).await.ok();
    expire();
    cluster.file("users.lock", "");
    let unsaved = list_nodes(&files, &[]).await;
    assert!(
        unsaved.stderr.contains("cannot save the refreshed"),
        "{unsaved:?}"
    );
    unsaved.ok();
    assert_eq!(*issuer.refreshes.lock(), 3);

    let spent = list_nodes(&files, &[]).await;
    spent.fails(1, &["OIDC", "invalid_grant", "log in again"]);
    assert_hides(&spent, "hunter2");
}
