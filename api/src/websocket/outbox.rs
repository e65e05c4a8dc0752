//! All that is on its way to one client.
//!
//! Whoever adds a message also tries to write it, without blocking, which saves waking a task.
//! What the socket does not take waits here, as shared payloads, for the connection's own task.
//! A client that falls too far behind loses its backlog and is closed with the reason.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use slotflow_dataflow::live::{Outgoing, Outlet, Subscription};
use tokio::io::AsyncWrite;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::Notify;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use super::rpc::{NOTIFICATION_RESULT, NOTIFICATION_TAIL, notification_head};

const MOST_BEHIND: usize = 25_000;
const TOO_MANY: &str = "the subscriber fell more than 25000 transactions behind";
const MOST_BYTES: usize = 1 << 30;
const TOO_LARGE: &str = "the subscriber fell more than 1 GiB behind";
/// Pongs to a client that is not reading are dropped past this.
const MOST_CONTROL_BYTES: usize = 1 << 20;
const WRITE_BYTES: usize = 256 << 10;
const LITTLE: usize = 4 * WRITE_BYTES;

/// Messages that have not been framed, and how much they amount to.
#[derive(Default)]
struct Backlog {
    messages: VecDeque<Outgoing>,
    /// How many transactions and blocks they stem from.
    causes: usize,
    /// The memory that they hold, counting a run of one shared payload once.
    bytes: usize,
}

impl Backlog {
    fn push(&mut self, message: Outgoing) {
        let (causes, bytes) = cost(&message, self.messages.back());
        (self.causes, self.bytes) = (self.causes + causes, self.bytes + bytes);
        self.messages.push_back(message);
    }

    fn pop(&mut self) -> Option<Outgoing> {
        let message = self.messages.pop_front()?;
        let (causes, bytes) = cost(&message, self.messages.front());
        (self.causes, self.bytes) = (self.causes - causes, self.bytes - bytes);
        Some(message)
    }
}

fn cost(message: &Outgoing, neighbour: Option<&Outgoing>) -> (usize, usize) {
    let same_cause = neighbour.is_some_and(|other| other.cause == message.cause);
    let shared = neighbour.is_some_and(|other| Arc::ptr_eq(&other.payload, &message.payload));
    (
        usize::from(!same_cause),
        size_of::<Outgoing>() + if shared { 0 } else { message.payload.len() },
    )
}

#[derive(Default)]
struct State {
    /// Whole frames, or the rest of one, that go out before the backlog.
    framed: Vec<u8>,
    backlog: Backlog,
    /// The socket is full, and only the connection's task will write until it is not.
    is_blocked: bool,
    is_broken: bool,
    /// No more messages are taken.
    is_closed: bool,
    overflow: Option<&'static str>,
    /// The last frames of all, which follow the backlog.
    farewell: Vec<u8>,
}

pub(super) struct Outbox {
    socket: OwnedWriteHalf,
    state: Mutex<State>,
    needs_task: Notify,
    has_room: Notify,
}

impl Outlet for Outbox {
    fn deliver(&self, messages: &mut Vec<Outgoing>) {
        let state = &mut *self.state.lock();
        if state.is_closed {
            return messages.clear();
        }
        messages.drain(..).for_each(|message| state.backlog.push(message));
        self.write_unless_blocked(state);
        let Backlog { causes, bytes, .. } = state.backlog;
        if causes > MOST_BEHIND || bytes > MOST_BYTES {
            state.overflow = Some(if causes > MOST_BEHIND { TOO_MANY } else { TOO_LARGE });
            (state.backlog, state.is_closed) = (Backlog::default(), true);
            metrics::counter!("slotflow_slow_subscribers_closed_total").increment(1);
            self.needs_task.notify_one();
        }
    }
}

impl Outbox {
    pub(super) fn new(socket: OwnedWriteHalf) -> Self {
        Self { socket, state: Mutex::default(), needs_task: Notify::new(), has_room: Notify::new() }
    }

    /// Writes whenever the socket has room, until it breaks or, with the reason, the backlog overflows.
    pub(super) async fn pump(&self) -> Option<&'static str> {
        loop {
            let State { is_blocked, is_broken, overflow, .. } = *self.state.lock();
            if is_broken || overflow.is_some() {
                return overflow;
            }
            tokio::select! {
                () = self.needs_task.notified() => {}
                () = self.write_when_ready(), if is_blocked => {}
            }
        }
    }

    /// Waits until little is waiting to be written. One task at a time may do this.
    pub(super) async fn room(&self) {
        while self.state.lock().backlog.bytes > LITTLE {
            self.has_room.notified().await;
        }
    }

    /// Ends the stream after the backlog, with some last messages and a close frame.
    pub(super) fn close(&self, last_words: Vec<String>, code: CloseCode, reason: &str) {
        let state = &mut *self.state.lock();
        state.is_closed = true;
        for text in last_words {
            frame(OpCode::Data(Data::Text), &[text.as_bytes()], &mut state.farewell);
        }
        let close = [&u16::from(code).to_be_bytes(), reason.as_bytes()];
        frame(OpCode::Control(Control::Close), &close, &mut state.farewell);
        self.write_unless_blocked(state);
    }

    /// Waits until all has been written, or never can be.
    pub(super) async fn drain(&self) {
        while self.state.lock().is_blocked {
            self.write_when_ready().await;
        }
    }

    async fn write_when_ready(&self) {
        // The write reports whatever went wrong here.
        _ = self.socket.writable().await;
        self.write(&mut self.state.lock(), 1);
        self.has_room.notify_one();
        // Between writes, the live graph can take the lock and other tasks can run.
        tokio::task::yield_now().await;
    }

    fn write_unless_blocked(&self, state: &mut State) {
        if !state.is_blocked {
            self.write(state, usize::MAX);
            if state.is_blocked || state.is_broken {
                self.needs_task.notify_one();
            }
        }
    }

    fn write(&self, state: &mut State, most_writes: usize) {
        thread_local! {
            static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
        }
        BUFFER.with_borrow_mut(|buffer| {
            for _ in 0..most_writes {
                buffer.clear();
                buffer.append(&mut std::mem::take(&mut state.framed));
                while buffer.len() < WRITE_BYTES
                    && let Some(message) = state.backlog.pop()
                {
                    frame_message(&message, buffer);
                }
                if state.backlog.messages.is_empty() {
                    buffer.append(&mut state.farewell);
                }
                let written = match self.socket.try_write(buffer) {
                    Ok(written) => written,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                    Err(_) => {
                        return *state =
                            State { is_broken: true, is_closed: true, ..State::default() };
                    }
                };
                state.framed.extend_from_slice(&buffer[written..]);
                state.is_blocked = !state.framed.is_empty() || !state.backlog.messages.is_empty();
                if !state.is_blocked || !state.framed.is_empty() {
                    return;
                }
            }
        });
    }
}

fn frame_message(message: &Outgoing, out: &mut Vec<u8>) {
    let (text, mut digits) = (OpCode::Data(Data::Text), itoa::Buffer::new());
    match message.subscription {
        None => frame(text, &[&message.payload], out),
        Some(Subscription { id, feed }) => {
            let [head, id, result] =
                [notification_head(feed), digits.format(id), NOTIFICATION_RESULT]
                    .map(str::as_bytes);
            frame(text, &[head, id, result, &message.payload, NOTIFICATION_TAIL.as_bytes()], out);
        }
    }
}

#[inline(always)]
fn frame(opcode: OpCode, parts: &[&[u8]], out: &mut Vec<u8>) {
    let len = parts.iter().map(|part| part.len() as u64).sum();
    FrameHeader { opcode, ..FrameHeader::default() }
        .format(len, out)
        .expect("a vector takes every write");
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// Where tungstenite writes its pongs and its answer to a close. It writes whole frames.
pub(super) struct ControlWriter(pub(super) Arc<Outbox>);

impl AsyncWrite for ControlWriter {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        frames: &[u8],
    ) -> Poll<io::Result<usize>> {
        const CLOSE: u8 = 0x88;
        let state = &mut *self.0.state.lock();
        if !state.is_closed && state.framed.len() < MOST_CONTROL_BYTES {
            state.framed.extend_from_slice(frames);
            if frames.first() == Some(&CLOSE) {
                (state.backlog, state.is_closed) = (Backlog::default(), true);
            }
            self.0.write_unless_blocked(state);
        }
        Poll::Ready(Ok(frames.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
