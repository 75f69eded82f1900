//! Stands in for a cluster's network. kube-apiserver sends its connections to Services, pods and
//! nodes here, and each goes to a loopback port or nowhere.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixListener, UnixStream};

use super::process::Folder;

type Routes = Arc<Mutex<HashMap<String, u16>>>;

pub struct Network {
    /// The flag that makes a kube-apiserver use it.
    pub flag: String,
    routes: Routes,
    _folder: Folder,
}

impl Network {
    pub fn start() -> Self {
        let (folder, routes) = (Folder::default(), Routes::default());
        let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": folder.path("socket")}}});
        let config = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        });
        let (listener, known) =
            (UnixListener::bind(folder.path("socket")).unwrap(), routes.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(connect(BufReader::new(stream), known.clone()));
            }
        });
        Self {
            flag: format!(
                "--egress-selector-config-file={}",
                folder.write("config", config.to_string())
            ),
            routes,
            _folder: folder,
        }
    }

    pub fn route(&self, host_and_port: &str, loopback_port: u16) {
        self.routes.lock().insert(host_and_port.to_owned(), loopback_port);
    }
}

async fn connect(mut client: BufReader<UnixStream>, routes: Routes) -> Option<()> {
    let mut request = String::new();
    while client.read_line(&mut request).await.ok()? > "\r\n".len() {}
    let port: u16 = *routes.lock().get(request.split(' ').nth(1)?)?;
    let mut upstream = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await.ok().map(drop)
}
