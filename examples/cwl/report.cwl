cwlVersion: v1.2
class: CommandLineTool

inputs:
  name: {type: string, inputBinding: {}}
  gpus: int?

baseCommand: [sh, -c, 'sleep 1; printf "%s: GPUs [%s]" "$0" "$GPUWRAP_GRANTED"']
stdout: line.txt

outputs:
  line:
    type: string
    outputBinding: {glob: line.txt, loadContents: true, outputEval: "$(self[0].contents)"}
