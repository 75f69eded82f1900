//! Stands in for a Service: each new connection goes to one of its ports, at random.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

pub struct Balancer {
    pub port: u16,
    targets: Arc<Mutex<Vec<u16>>>,
    cut: Arc<Notify>,
    mute: Arc<Notify>,
}

impl Balancer {
    pub async fn start(targets: &[u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let balancer = Self {
            port: listener.local_addr().unwrap().port(),
            targets: Arc::new(Mutex::new(targets.to_vec())),
            cut: Arc::default(),
            mute: Arc::default(),
        };
        let (targets, signals) =
            (balancer.targets.clone(), [balancer.cut.clone(), balancer.mute.clone()]);
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (target, [cut, mute]) =
                    (fastrand::choice(targets.lock().clone()), signals.clone());
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", target?)).await.ok()?;
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => Some(()),
                        () = cut.notified() => None,
                        () = mute.notified() => std::future::pending().await,
                    }
                });
            }
        });
        balancer
    }

    pub fn send_to(&self, targets: &[u16]) {
        *self.targets.lock() = targets.to_vec();
    }

    /// Leaves every open connection open, and passes nothing more over it.
    pub fn mute(&self) {
        self.mute.notify_waiters();
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.cut.notify_waiters();
    }
}
