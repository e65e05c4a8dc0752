export type Commitment = "processed" | "confirmed" | "finalized";

/** An item of a payload or a row of a view, with the fields that were asked for. */
export type Item = Record<string, unknown>;

/** Filters, each a list of allowed values, and relations. */
export type Request = Record<string, boolean | string | readonly unknown[] | null>;

type Kind = "transaction" | "instruction" | "balance" | "tokenBalance" | "log" | "event" | "reward";

export type Query = {
  fields?: { [kind in Kind | "block"]?: Record<string, boolean> };
  includeAllBlocks?: boolean;
} & { [kind in Kind as `${kind}s`]?: readonly Request[] };

export interface Transaction {
  type: "transaction";
  cursor: string;
  slot: number;
  transactionIndex: number;
  blockTime?: number;
  transaction?: Item;
  instructions?: Item[];
  balances?: Item[];
  tokenBalances?: Item[];
  logs?: Item[];
  events?: Item[];
  /** With `malformed`, all that there is of a transaction that cannot be read. */
  signature?: string;
  malformed?: string;
}

export interface Block {
  type: "block";
  cursor: string;
  slot: number;
  blockTime?: number;
  header?: Item;
  rewards?: Item[];
}

export type Data = Transaction | Block;

export type Message =
  | Data
  /** All above `slot` is taken back. `undone` is what this stream gave of that, newest first. */
  | { type: "rollback"; cursor: string; slot: number; undone: Data[] }
  /** `final` is what this stream gave, and can now no longer be taken back. */
  | { type: "finalized"; cursor: string; slot: number; final: Data[] }
  | { type: "gap"; cursor: string; first: number; last: number }
  | { type: "end"; cursor: string; slot: number }
  | { type: "partial"; cursor: string };

export type ViewMessage =
  | { type: "snapshot"; cursor?: string; slot: number | null; rows: Item[] }
  | { type: "changes"; cursor?: string; slot: number; rows: (Item & { diff: number })[] }
  | { type: "gap"; cursor?: string; first: number; last: number };

export interface ConnectionOptions {
  /** Ends the iteration. */
  signal?: AbortSignal;
  /** Is told why a connection was lost, before each new attempt. */
  onRetry?: (reason: string) => void;
  /** How long a connection may be silent, by default a minute. */
  idleMillis?: number;
  /** How many messages may wait for you before the client pauses, by default 50,000. */
  backlog?: number;
}

export interface StreamOptions extends ConnectionOptions {
  commitment?: Commitment;
  fromSlot?: number;
  fromTime?: number | string;
  toSlot?: number;
  /** The cursor of the last message that you handled. */
  after?: string;
}

export interface ViewOptions extends ConnectionOptions {
  commitment?: Commitment;
  filter?: Item;
  chart?: Item;
  after?: string;
}

/** The server could not be reached at first, or refused the subscription. */
export class SubscriptionError extends Error {}

/** Each message of `streamSubscribe` once, in order, however often the connection drops. */
export function subscribe(url: string, query: Query, options?: StreamOptions): AsyncGenerator<Message, void>;

/** The same for `viewSubscribe`. */
export function subscribeView(url: string, name: string, options?: ViewOptions): AsyncGenerator<ViewMessage, void>;

/** Brings a list of all that a stream gave up to date with its next message. */
export function apply(held: Data[], message: Message): void;

/** Brings a view's rows up to date with its next message. */
export function applyToView(rows: Item[], message: ViewMessage): Item[];
