// What Python sends, for `tsc --checkJs`. Blocks are made in blocks.py, and the rows of a tree in tree_view.py.

/** The part of anywidget's model that we use. `Traits` are the synced traits. */
export interface Model<Traits> {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  set<Name extends keyof Traits>(name: Name, value: Traits[Name]): void;
  save_changes(): void;
  send(message: object): void;
  on(event: string, listener: Function): void;
  off(event: string, listener: Function): void;
}

export interface ComponentTraits {
  _dom_classes: string[];
  _status: { busy?: boolean; closed?: string };
  _pick_id: string;
  _saved_view: { id?: string; data: Record<string, string> };
  selected?: string[];
}

// Panels

/** The name of a panel's `@action` method, and its arguments. */
export type Action = [string, ...unknown[]];

export interface PanelTraits extends ComponentTraits {
  _drawing: string;
  _message: { tone?: string; text?: string; notes?: string[]; retry?: { label: string; action: Action } };
  _earlier_failures: string[];
  [formField: string]: any;
}

export interface Drawing {
  revision: number;
  pick: string[] | null;
  fields: string[];
  live: string[]; // the fields that the blocks follow with no help from Python
  blocks: Block[];
}

export type Answer = { answer: any; buffers: DataView[] };
export type PanelReply = { type: "done" | "answer"; id: string; answer?: unknown; error?: string };
export type PanelMessage = PanelReply | { type: "progress"; share: number | null; text: string };

export interface Block {
  type: string;
  trait?: string;
  [field: string]: unknown;
}

export interface Context {
  types: Record<string, (context: Context) => { element: HTMLElement; update: (block: any) => void }>;
  get(trait: string): any;
  set(trait: string, value: unknown): void;
  /** Resolves when Python has answered. With `once`, a repeat that comes before the answer is not sent. */
  act(action: Action, options?: { label?: string; once?: boolean }): Promise<void>;
  /** What the panel's `answer` method gives. */
  ask(question: unknown): Promise<Answer>;
}

export interface Drawn<Fields> {
  element: HTMLElement;
  update: (block: Fields) => void;
}

/** Makes the elements of one type of block. */
export type BlockType<Type extends keyof Blocks> = (context: Context) => Drawn<Blocks[Type]>;

export type Update<Type extends keyof Blocks> = (block: Blocks[Type]) => void;

export interface Field {
  trait: string;
  label: string;
  placeholder?: string;
}

export interface Series {
  name: string;
  x: number[];
  y: (number | null)[];
  dashed: boolean;
  chosen: number | null;
  /** Its points only mark places: no line joins them, and their height is no value. */
  marker?: boolean;
}

/** The fields of each type of block, once what follows a slider is resolved. */
export interface Blocks {
  group: { blocks: Block[]; hidden?: boolean };
  details: { title: string; blocks: Block[] };
  text: { text: string; tone: string };
  facts: { items: [label: string, value: string][] };
  code: { text: string; placeholder: string };
  fill_window: {};
  number: Field & { whole: boolean; optional: boolean };
  editable: { value: number | null; label: string; action: Action; disabled?: boolean };
  entry: Field;
  checkbox: Field;
  choice: Field & { options: [value: unknown, label: string][] };
  slider: Field & { range: [low: number, high: number, step: number]; percent: boolean };
  button: { label: string; action: Action; primary: boolean; disabled: boolean; hint: string };
  tabs: { trait: string; options: string[] };
  histogram: {
    label: string;
    counts: number[];
    marked: number[] | null;
    range: [number, number];
    log: boolean;
    grid: number[];
    units?: boolean;
  };
  lines: { label: string; series: Series[]; x_label: string; log: boolean; action: string | null; marks: [number, string][] };
  rate_curve: {
    label: string;
    rates: number[];
    losses: number[];
    smoothed: number[];
    range: [low: number, high: number];
    suggestion: number | null;
    current: number;
    action: string | null;
  };
  image: { label: string; pixels: string; shape: [height: number, width: number] };
  table: { label: string; headings: string[]; rows: (Block | string | number | null)[][]; left: number; current: number | null };
  bars: { label: string; labels: string[]; shares: number[]; after: number[] | null; texts: string[] | null };
  group_name: { name: string; color: number | null; picked: boolean; action: Action };
  group_options: { text: string; label: string; action: Action; disabled?: boolean };
  rate_plot: {
    label: string;
    points: { groups: string[]; line: string; depth: number | null; color: number | null; typed: boolean }[];
    rates: number[];
    action: string | null;
  };
  heat_map: {
    label: string;
    rows: string[];
    columns: string[];
    shades: (number | null)[][];
    texts: string[][];
    chosen: [row: number, column: number][];
    action: string | null;
  };
}

// Navigation

export interface ToolGroup {
  name: string;
  tools: string[];
  everyday: string[];
}

export interface NavigationTraits extends ComponentTraits {
  tab: string;
  _groups: ToolGroup[];
}

// Trees

export interface TreeTraits extends ComponentTraits {
  selected: string[];
  highlighted: string[];
  filter: string;
  fold_repeats: boolean;
  sort: string;
  ascending: boolean;
  mode?: "tree" | "flow";
  show?: string;
  _order: string;
  _rows: string;
  _version: number;
  _error: string;
}

/** Each distinct value once, and an index for each row. */
export interface Interned<Value> {
  values: Value[];
  indices: number[];
}

export interface Column {
  title: string;
  width: number;
  texts: Interned<string> | null;
  shares: (number | null)[] | null;
  right: boolean;
  spare: number;
  full_bar: number | null;
  /** Whether it can be sorted. */
  values: boolean;
  is_old: boolean;
}

export interface RowData {
  title: string;
  parents: number[];
  labels: Interned<string>;
  marks: Interned<Badge[]>;
  columns: Column[];
  tensors: string;
  // A model's list
  flow?: RowData | null;
  measures?: [name: string, label: string][];
  shows?: string;
  note?: { text?: string; code?: string; is_old?: boolean; repeats?: boolean };
  /** While only the first rows have come: which have rows under them. */
  held_back?: boolean[];
  // Its flow
  names?: string[];
  /** Each row's own in the tree, or -1. */
  layers?: number[];
  sources?: number[][];
  side_inputs?: string[][];
  opened?: number[];
}

export interface Order {
  title: string;
  ascending: boolean;
  rows: number[];
}

/** How one row is listed. `checked` is null for a row that cannot be picked. */
export interface Line {
  row: number;
  twins: number[];
  run: number;
  open: boolean;
  checked: string | null;
  lit: string | null;
  isRanked: boolean;
  lanes?: Element;
  fedBy: string[];
}

/** `late` is its place among the columns whose cells are asked for, or -1. `scale` is the share of a full bar. */
export type ShownColumn = Column & { late: number; scale?: number };
export type Cell = [text: string, share: number | null];
export type Badge = [symbol: string, meaning: string, color: number, tint: boolean];

export type TreeMessage =
  | { type: "matches"; query: string; names: string[]; problem: string }
  | { type: "measured" }
  | { type: "cells"; version: number; cells: [row: number, cells: Cell[]][] };
