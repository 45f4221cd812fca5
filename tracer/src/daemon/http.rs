//! Serves `/metrics` and `/healthz`. No client can hold more than a connection, nor that for long.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Bytes, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, task::JoinHandle};

use crate::render::prometheus::CONTENT_TYPE;

/// Past this many, the oldest is closed, so that idle clients cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 64;
const HEADER_PATIENCE: Duration = Duration::from_secs(5);
const CONNECTION_PATIENCE: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 16 << 10;

pub trait Site: Send + Sync + 'static {
    fn metrics(&self) -> Bytes;

    /// What is wrong, if anything is.
    fn problem(&self) -> Option<String>;
}

pub async fn serve(listener: TcpListener, site: Arc<impl Site>) -> Infallible {
    let mut connections = Vec::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, which time may mend.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.remove(0).abort();
        }
        let site = site.clone();
        connections.push(tokio::spawn(async move {
            let service =
                service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&request, &*site))));
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_PATIENCE)
                .max_buf_size(MAX_HEADER_BYTES)
                .keep_alive(false);
            let _ = tokio::time::timeout(
                CONNECTION_PATIENCE,
                builder.serve_connection(TokioIo::new(stream), service),
            )
            .await;
        }));
        // Lets the new connection be served before a flood can push it out.
        tokio::task::yield_now().await;
    }
}

fn answer<B>(request: &Request<B>, site: &impl Site) -> Response<Full<Bytes>> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, site.metrics()),
        (&Method::GET | &Method::HEAD, "/healthz") => match site.problem() {
            None => (StatusCode::OK, "ok\n".into()),
            Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("{problem}\n").into()),
        },
        (&Method::GET | &Method::HEAD, _) => {
            (StatusCode::NOT_FOUND, "gputrace serves /metrics and /healthz\n".into())
        }
        _ => (StatusCode::METHOD_NOT_ALLOWED, "only GET is served\n".into()),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(CONTENT_TYPE));
    response
}
